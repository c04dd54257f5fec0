"""Where the compilers' caches go."""

import pytest

from trimtab.pod import environment, ipc
from trimtab.pod.command import Program

CACHES = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
READ_ONLY = "/dev/null/folder"  # even for root


@pytest.fixture
def pod(tmp_path):
    return {ipc.SOCKET_VARIABLE: "/pod/agent", "TMPDIR": str(tmp_path), "HOME": str(tmp_path)}


def launcher_of(variables):
    return environment.for_launcher(Program(("train.py",)), variables)


def caches(variables):
    return [launcher_of(variables).get(name) for name in CACHES]


def test_only_defaults_that_cannot_be_written_move(pod):
    assert caches(pod) == [None, None]
    read_only = pod | {"TMPDIR": READ_ONLY, "HOME": READ_ONLY}
    assert caches(read_only) == ["/pod/agent-inductor", "/pod/agent-triton"]
    assert caches(read_only | dict.fromkeys(CACHES, "/mine")) == ["/mine", "/mine"]


def test_a_wrapper_s_own_temporary_folder_is_used_only_if_it_has_a_cache(pod, tmp_path):
    nested = launcher_of(pod) | {"TMPDIR": str(tmp_path / "fresh")}
    assert caches(nested) == ["/pod/agent-inductor", None]
    (tmp_path / "fresh/torchinductor_me").mkdir(parents=True)
    assert caches(nested) == [None, None]
