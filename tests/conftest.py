import gc
import os
import signal
import sys

import pytest

pytest.register_assert_rewrite("tests.loops.elastic.jobs")
# Jobs find `python` and `torchrun` on PATH, and the developer may have another environment active.
JOBS_BIN = os.environ.get("JOBS_BIN") or os.path.dirname(sys.executable)
os.environ["PATH"] = os.pathsep.join([JOBS_BIN, *os.get_exec_path()])


@pytest.fixture(autouse=True)
def keep_sigterm():
    """The training loops take the signal over."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that torch and transformers have made
    # On a busy machine, torch's threads spend most of their time waiting for each other.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
