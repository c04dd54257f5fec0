"""Real agents run real probes, and then train on the port that those used."""

import pytest

from tests.local.runs import Run, write

pytestmark = pytest.mark.slow

SCRIPT = """
    import os
    from torch.distributed import TCPStore
    TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])).add("ranks", 1)
    print("trained")
"""


def test_the_workers_start_once_every_pod_is_measured(tmp_path):
    script = write(tmp_path / "train.py", SCRIPT)
    with Run(tmp_path, ["python", script], nodes=3, preflight=True) as run:
        status = run.wait()
    assert (status.phase, status.restarts) == ("Succeeded", 0)
    assert run.output.count("preflight: run 1") == run.output.count("trained") == 3
    assert run.output.rindex("preflight: run") < run.output.index("trained")
    [summary] = (each for each in status.decisions if each.action == "Preflight")
    # A busy machine may slow a probe, but each must have given a result.
    assert "of 3 pods passed" in summary.message
    assert "no result" not in summary.message + run.output
