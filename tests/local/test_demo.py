import subprocess

from tests.local.runs import BIN, PATIENCE_SECONDS


def test_the_demo_reshards_after_its_kill_and_loses_no_step():
    command = [BIN / "trimtab", "demo", "--steps=20"]
    demo = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert "going on with replicas of widths 1+2" in demo.stdout
    assert "with 0 steps lost" in demo.stdout
