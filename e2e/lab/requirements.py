"""Print what it takes to build a project and install it with one extra.

Usage: requirements.py PYPROJECT EXTRA
"""

import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement


def of_extra(project: dict[str, Any], extra: str) -> Iterator[str]:
    for line in project["optional-dependencies"][extra]:
        requirement = Requirement(line)
        if requirement.name == project["name"]:  # One extra includes others.
            for included in sorted(requirement.extras):
                yield from of_extra(project, included)
        else:
            yield line


if __name__ == "__main__":
    pyproject = tomllib.loads(Path(sys.argv[1]).read_text())
    print(
        *pyproject["build-system"]["requires"],
        *pyproject["project"].get("dependencies", []),
        *of_extra(pyproject["project"], sys.argv[2]),
        sep="\n",
    )
