"""`trimtab nodes`."""

import asyncio
import json
import time
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trimtab_operator.cli.cluster import Context, Kubeconfig, connect
from trimtab_operator.cli.output import CommandError, Format, Output
from trimtab_operator.policy.quarantine import cordons, notices
from trimtab_operator.policy.quarantine.record import RECORD_ANNOTATION, Stage
from trimtab_operator.policy.quarantine.survey import Node

if TYPE_CHECKING:
    from trimtab_operator.kube.client import Api

_ATTEMPTS = 5  # the kubelet writes to its Node too
_UNREADABLE = f"Its {RECORD_ANNOTATION} annotation is damaged or too new."

app = typer.Typer()


@app.callback(invoke_without_command=True)
def nodes(
    invocation: typer.Context,
    everything: Annotated[bool, typer.Option("--all", help="Those in service too.")] = False,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """List the nodes that are suspect, cordoned or on probation, and why."""
    invocation.obj = kubeconfig, context
    if invocation.invoked_subcommand:
        return
    rows = [_row(node) for node in asyncio.run(_list(connect(kubeconfig, context)))]
    rows = [row for row in rows if everything or row["stage"] != Stage.IN_SERVICE]
    if output is Format.JSON:
        typer.echo(json.dumps({"nodes": rows}, indent=2))
    elif rows:
        _print(rows)
    else:
        typer.echo("No node is suspect, cordoned or on probation.")


@app.command()
def release(
    invocation: typer.Context,
    node: Annotated[str, typer.Argument(help="The node's name.")],
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Put a node back in service now. What it has shown so far will not cordon it again."""
    api = connect(kubeconfig or invocation.obj[0], context or invocation.obj[1])
    still_cordoned = asyncio.run(_release(api, node))
    remark = ", but someone else's cordon stays on it" if still_cordoned else ""
    typer.echo(f"node/{node} released{remark}")


async def _list(api: "Api") -> list[Node]:
    from trimtab_operator.kube import nodes

    return [nodes.view(raw) for raw in (await api.request("GET", nodes.PATH))["items"]]


async def _release(api: "Api", name: str) -> bool:
    """All of it is done from here, so that it works after Trimtab is uninstalled too."""
    from trimtab_operator.kube import nodes
    from trimtab_operator.kube.client import ApiError

    if not name.strip("."):
        raise CommandError(f"{name!r} is not a node's name")
    path = f"{nodes.PATH}/{quote(name, safe='')}"
    for _ in range(_ATTEMPTS):
        raw = await api.request("GET", path)
        record = nodes.view(raw).record
        if record is None:
            raise CommandError(f"{name}: {_UNREADABLE} Delete it, and run `kubectl uncordon`.")
        if not record.case:
            raise CommandError(f"{name}: Trimtab has neither cordoned it nor any suspicion of it")
        turn = cordons.release(record, time.time())
        try:
            raw = await nodes.write(api, raw, turn.record)
        except ApiError as error:
            if error.status != 409:
                raise
            continue
        assert turn.notice
        await nodes.post(api, raw, turn.notice)
        await _update_condition(api, path)
        return nodes.view(raw).unschedulable
    raise CommandError(f"{name} keeps changing; try again")


async def _update_condition(api: "Api", path: str) -> None:
    """It races with Kubernetes, which answers the release by removing the node's taint."""
    from trimtab_operator.kube import nodes
    from trimtab_operator.kube.client import ApiError

    for attempt in range(1, _ATTEMPTS + 1):
        try:
            await nodes.update_condition(api, await api.request("GET", path))
            return
        except ApiError as error:
            if error.status != 409 or attempt == _ATTEMPTS:
                typer.echo(f"its condition is left for the operator to update: {error}", err=True)
                return


def _row(node: Node) -> dict[str, Any]:
    row: dict[str, Any] = {
        "name": node.name,
        "stage": Stage.IN_SERVICE,
        "since": None,
        "relapses": 0,
    }
    if (record := node.record) is None:
        return row | {"stage": "Unknown", "evidence": [_UNREADABLE], "next": ""}
    row |= {"relapses": record.relapses, "evidence": [], "next": ""}
    if not (case := node.cordon or record.suspicion):
        return row
    others = node.cordon.faults.values() if node.cordon else ()
    return row | {
        "stage": record.stage,
        "since": f"{case.since:%Y-%m-%dT%H:%M:%SZ}",
        "evidence": list(dict.fromkeys([case.evidence, *others])),
        "next": notices.next_step(record),
    }


def _print(rows: list[dict[str, Any]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in ("NAME", "STAGE", "SINCE", "RELAPSES"):
        table.add_column(heading, no_wrap=True)
    table.add_column("WHY", overflow="fold")
    for row in rows:
        why = "\n".join(filter(None, [*row["evidence"], row["next"]]))
        printable = "".join(c if c.isprintable() or c == "\n" else " " for c in why)
        cells = row["name"], row["stage"], row["since"] or "", row["relapses"], printable
        table.add_row(*(Text(str(cell)) for cell in cells))
    console = Console()
    console.width = console.width if console.is_terminal else 1000  # a pipe gets whole lines
    console.print(table)
