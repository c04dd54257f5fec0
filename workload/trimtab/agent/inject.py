"""The init container: copy the `trimtab` package to where the training container will see it."""

import importlib.util
import shutil
import sys
from pathlib import Path


def inject(folder: Path) -> None:
    """Copy the package, and NVIDIA's Python binding if it is installed, into `folder`."""
    package = Path(__file__).parent.parent
    # With its bytecode, which the copied mtimes keep valid, and another Python version ignores.
    shutil.copytree(package, folder / "trimtab", dirs_exist_ok=True)
    # Where only the process that reads the GPUs looks, and only if the image has no copy.
    if (binding := importlib.util.find_spec("pynvml")) and binding.origin:
        bundled = folder / "trimtab/agent/metrics/bundled"
        bundled.mkdir(exist_ok=True)
        shutil.copyfile(binding.origin, bundled / "pynvml.py")


if __name__ == "__main__":
    inject(Path(sys.argv[1]))
