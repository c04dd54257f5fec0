"""A throwaway virtual environment that sees the machine's own packages, and adds what they lack.

As a command, `environment PYTHON_VERSION ARCHITECTURE` downloads all that it could have to add.
"""

import os
import shutil
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / ".gpu-wheels"
_PIP_OPTIONS = ["--quiet", "--disable-pip-version-check", "--only-binary=:all:"]
_COMMAND = "#!{python}\nfrom trimtab_operator.cli import main\n\nmain()\n"


def requirements():
    """Neither torch nor what depends on it: those are the machine's."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [*project["optional-dependencies"]["cli"], "nvidia-ml-py>=12", "pytest>=8"]


def download(python_version, architecture):
    shutil.rmtree(WHEELS, ignore_errors=True)
    platforms = [f"--platform=manylinux{glibc}_{architecture}" for glibc in ("2014", "_2_28")]
    target = [f"--python-version={python_version}", *platforms, f"--dest={WHEELS}"]
    pip = [sys.executable, "-m", "pip", "download", *_PIP_OPTIONS]
    subprocess.run([*pip, *target, "pip", *requirements()], check=True)
    size = sum(wheel.stat().st_size for wheel in WHEELS.iterdir())
    print(f"{WHEELS} has {size / 2**20:.0f} MiB for Python {python_version} on {architecture}")


def create(folder):
    """Return the new environment's Python, which has the checkout's `trimtab`."""
    venv.create(folder, symlinks=True)
    python, [packages] = folder / "bin/python", folder.glob("lib/python*/site-packages")
    sites = {*site.getsitepackages(), site.getusersitepackages()}
    lines = [str(ROOT / "operator"), str(ROOT / "workload")]
    lines += [f"import site; site.addsitedir({path!r})" for path in sys.path if path in sites]
    (packages / "machine.pth").write_text("\n".join(lines))
    (folder / "bin/trimtab").write_text(_COMMAND.format(python=python))
    (folder / "bin/trimtab").chmod(0o755)
    return python


def install_command(python):
    """pip leaves a package outside the environment as it is, even one that is too old."""
    pip, source = ["-m", "pip"], []
    if wheel := next(WHEELS.glob("pip-*.whl"), None):
        pip, source = [wheel / "pip"], ["--isolated", "--no-index", f"--find-links={WHEELS}"]
    options = [*_PIP_OPTIONS, "--no-compile", "--no-warn-conflicts", *source]
    return [python, *pip, "install", *options, *requirements()]


def variables(folder):
    """Return those of every process that runs in the environment."""
    defaults = {
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),  # not into the machine's packages
    }
    found = defaults | dict(os.environ)
    if found["PYTHONPYCACHEPREFIX"]:
        found.pop("PYTHONDONTWRITEBYTECODE", None)
    return found | {
        "PATH": os.pathsep.join([str(folder / "bin"), *os.get_exec_path()]),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "",
    }


if __name__ == "__main__":
    download(*sys.argv[1:])
