"""Compile `csrc` once for each source, torch and Python. All checkouts share the result."""

import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

_SOURCES = Path(__file__).parent / "csrc"


@functools.cache
def site() -> Path:
    """Return a folder with the extension module, and an entry point by which torch loads it."""
    digest = hashlib.sha256(importlib.metadata.version("torch").encode())
    for source in sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")]):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "trimtab-standin" / digest.hexdigest()[:16]
    library = folder / f"standin_native{sysconfig.get_config_var('EXT_SUFFIX')}"
    metadata = folder / "standin-0.dist-info"
    metadata.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            (metadata / "METADATA").write_text("Name: standin\nVersion: 0\n")
            (metadata / "entry_points.txt").write_text(
                "[torch.backends]\nstandin = tests.standin.install:install\n"
            )
            _compile(folder / "unfinished")
            (folder / "unfinished").rename(library)
    return folder


def _compile(output: Path) -> None:
    torch = Path(importlib.util.find_spec("torch").origin).parent
    flags = ["-std=c++20", "-O0", "-fPIC", "-w", "-fvisibility=hidden", "-shared", "-s"]
    paths = [f"-I{torch}/include", f"-I{sysconfig.get_path('include')}", f"-L{torch}/lib"]
    libraries = ["-lc10", "-ltorch_cpu", "-ltorch_python"]  # torch has loaded them by then
    command = ["c++", *flags, *paths, _SOURCES / "module.cpp", *libraries, "-o", output]
    subprocess.run(command, check=True)
