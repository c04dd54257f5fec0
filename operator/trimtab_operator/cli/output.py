"""What the commands that report have in common."""

from enum import StrEnum
from typing import Annotated

import typer


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"


Output = Annotated[Format, typer.Option("--output", "-o", help="How to print the result.")]


class CommandError(Exception):
    """Its text is printed, and the command exits with 2."""
