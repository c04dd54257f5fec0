"""`trimtab validate`."""

from pathlib import Path
from typing import Annotated

import typer

from trimtab_operator.api.base import GROUP, KIND
from trimtab_operator.api.manifest import load_jobs


def validate(
    file: Annotated[Path, typer.Argument(help="A YAML or JSON manifest, or - for standard input.")],
) -> None:
    """Check a manifest's TrainingJobs as a cluster would, without needing one."""
    for job in load_jobs(file):
        typer.echo(f"{KIND.lower()}.{GROUP}/{job.metadata.name} is valid")
