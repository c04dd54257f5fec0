"""`trimtab demo --gpu`, as a new user would run it."""

import os
import subprocess

from tests.local.runs import BIN, write

LOG_GROUPS = """
    import logging

    logging.getLogger("trimtab.distributed").setLevel(logging.INFO)
    logging.getLogger("trimtab.distributed").addHandler(logging.FileHandler({!r}))
"""


def test_demo(tmp_path):
    groups, out = tmp_path / "groups", tmp_path / "out"
    write(tmp_path / "site/sitecustomize.py", LOG_GROUPS.format(str(groups)))
    paths = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    command = [BIN / "trimtab", "demo", "--gpu", "--steps=20", f"--out={out}"]
    try:
        with (tmp_path / "output").open("w") as file:
            variables = os.environ | {"PYTHONPATH": paths}
            subprocess.run(command, env=variables, stdout=file, stderr=file, check=True)
    finally:
        logs = "".join(log.read_text() for log in out.rglob("*.log"))
        print(logs[-20_000:], output := (tmp_path / "output").read_text())
    assert "formed nccl group" in groups.read_text() and "gloo" not in groups.read_text()
    assert "going on with replicas of widths 1+2" in output
    assert "with 0 steps lost" in output
    assert "replicas of widths 1+2" in (out / "report.html").read_text()
