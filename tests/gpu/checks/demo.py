"""`trimtab demo --gpu`, as a new user would run it."""

import subprocess

from tests.local.runs import BIN


def test_demo(tmp_path):
    command = [BIN / "trimtab", "demo", "--gpu", "--steps=25", f"--out={tmp_path}"]
    try:
        with (tmp_path / "output").open("w") as file:
            subprocess.run(command, stdout=file, stderr=file, check=True)
    finally:
        logs = "".join(log.read_text() for log in tmp_path.rglob("*.log"))
        print(logs[-20_000:], output := (tmp_path / "output").read_text())
    assert "formed nccl group" in logs and "gloo" not in logs
    assert "going on with replicas of widths 1+2" in output
    assert "with 0 steps lost" in output
    assert "replicas of widths 1+2" in (tmp_path / "report.html").read_text()
