"""The way to a cluster, for the commands that need one. It follows kubectl's conventions."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from trimtab_operator.kube.client import Api

Kubeconfig = Annotated[Path | None, typer.Option(help="The kubeconfig file, if not kubectl's.")]
Context = Annotated[str | None, typer.Option(help="The kubeconfig's context, if not the current.")]


def connect(kubeconfig: Path | None, context: str | None) -> "Api":
    from trimtab_operator.kube import client  # a second's import, which other commands are spared

    client.log_in(kubeconfig, context)
    return client.Api(connections=4)
