"""The jobs of `make test-oldest` really get the oldest Python and torch that the package claims."""

import os
import tomllib
from pathlib import Path

import pytest

from tests.local.runs import Run

pytestmark = pytest.mark.skipif("JOBS_BIN" not in os.environ, reason="for make test-oldest")

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
SCRIPT = """
import importlib.metadata, sys
torch = importlib.metadata.version("torch").split(".")
open("versions", "w").write(">={}.{} torch>={}.{}".format(*sys.version_info[:2], *torch))
"""


def test_workers_run_on_the_oldest_versions(tmp_path):
    with Run(tmp_path, ["python", "-c", SCRIPT], warmRestart=False) as run:
        run.wait()
    python, torch = (tmp_path / "versions").read_text().split()
    assert python == PROJECT["requires-python"]
    assert torch in PROJECT["optional-dependencies"]["all"]
