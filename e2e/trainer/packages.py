"""Gather the training image's packages from the Python that runs this script.

Usage: packages.py DIR

Only torch, accelerate and what they require are taken. A training pod therefore cannot import
trimtab, or a dependency of the operator's, unless Trimtab itself put it there.
"""

import compileall
import os
import shutil
import sys
from importlib.metadata import Distribution, distribution
from importlib.util import cache_from_source
from pathlib import Path

from packaging.requirements import Requirement

WANTED = ("torch", "accelerate")

SCRIPT = """\
#!/usr/local/bin/python
import sys
from {module} import {function}
if __name__ == "__main__":
    sys.exit({function}())
"""


def with_dependencies(names: tuple[str, ...]) -> list[Distribution]:
    found: dict[str, Distribution] = {}
    pending = [Requirement(name) for name in names]
    seen = set(pending)
    while pending:
        requirement = pending.pop()
        package = distribution(requirement.name)
        found[package.name] = package
        extras = ("", *requirement.extras)
        for needed in map(Requirement, package.requires or []):
            applies = not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in extras)
            if applies and needed not in seen:
                seen.add(needed)
                pending.append(needed)
    return [found[name] for name in sorted(found)]


def link_files(package: Distribution, site_packages: Path) -> None:
    files = [Path(file) for file in package.files or []]
    # The package's record lacks what was compiled after its installation.
    files += [Path(cache_from_source(file)) for file in files if file.suffix == ".py"]
    for file in files:
        source, target = Path(package.locate_file(file)), site_packages / file
        if ".." in file.parts or not source.exists() or target.exists():
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, target)
        except OSError:  # Another file system.
            shutil.copy2(source, target)


def write_scripts(package: Distribution, directory: Path) -> None:
    """Write them anew, since the installed ones name an interpreter that the pod lacks."""
    directory.mkdir(exist_ok=True)
    for entry in package.entry_points.select(group="console_scripts"):
        script = directory / entry.name
        script.write_text(SCRIPT.format(module=entry.module, function=entry.attr))
        script.chmod(0o755)


def gather(directory: Path) -> None:
    packages = with_dependencies(WANTED)
    contents = "\n".join([sys.version, *(f"{p.name}=={p.version}" for p in packages)])
    record = directory / "contents.txt"
    if record.exists() and record.read_text() == contents:
        return
    shutil.rmtree(directory, ignore_errors=True)
    for package in packages:
        link_files(package, directory / "site-packages")
        write_scripts(package, directory / "bin")
    # The volume is read-only, and without .pyc files every `import torch` is ten times slower.
    compileall.compile_dir(directory / "site-packages", quiet=2)
    record.write_text(contents)


if __name__ == "__main__":
    gather(Path(sys.argv[1]))
