import subprocess

from tests.local.runs import BIN, PATIENCE_SECONDS


def test_the_demo_tries_loader_workers_and_reshards_after_its_kill_with_no_step_lost():
    command = [BIN / "trimtab", "demo", "--steps=100"]
    demo = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert "loaderWorkers from 0 to" in demo.stdout
    assert "going on with replicas of widths 1+2" in demo.stdout
    assert "with 0 steps lost" in demo.stdout
