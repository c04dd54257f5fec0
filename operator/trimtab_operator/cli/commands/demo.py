"""`trimtab demo`: a real local run, in which a worker is killed."""

import contextlib
import itertools
import os
import re
import signal
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from trimtab_operator.api.job import Metadata, TrainingJob
from trimtab_operator.api.spec import Checkpoint, Spec, TensorParallel
from trimtab_operator.api.status import Phase, Status
from trimtab_operator.cli.commands.run import report_outcome
from trimtab_operator.cli.demo_display import DemoDisplay
from trimtab_operator.cli.output import CliError, require_module
from trimtab_operator.local import backend, gpus

_REPLICAS, _TENSOR_PARALLEL_SIZE = 2, 2
_VICTIM_RANK = 0  # it also hosts the rendezvous store
_LATENCY_SECONDS = 0.03  # of simulated storage, for each sample; the script has no loader workers
_MIN_TEXT_BYTES = 1024
_STARTED = re.compile(r"\[rank (\d+)\] pid (\d+) has joined")
_STEP = re.compile(r"\[rank (\d+)\] step (\d+) loss (\S+)")


def demo(
    data: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="Your own text to train on."),
    ] = None,
    steps: Annotated[int, typer.Option(min=20, help="How long to train.")] = 900,
    out: Annotated[
        Path | None, typer.Option(help="Keep logs, checkpoints and the report here.")
    ] = None,
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Train on this machine's GPUs. One is enough.")
    ] = False,
) -> None:
    """Train a small GPT on this machine; watch it get tuned, lose a worker, and reshard."""
    from trimtab_operator.cli.report.page import render  # other commands are spared its templates

    for module in ("torch", "numpy"):
        require_module(module, "the demo", "all")
    if data and data.stat().st_size < _MIN_TEXT_BYTES:
        raise CliError(f"{data} is too short to train on: under {_MIN_TEXT_BYTES} bytes")
    if out and (out / "checkpoints").exists():
        raise CliError(f"{out} holds an earlier run; choose another folder")
    if gpu and not gpus.count(sys.executable, os.environ):
        raise CliError("torch sees no GPU on this machine; leave out --gpu")
    display = DemoDisplay(steps)
    with tempfile.TemporaryDirectory(prefix="trimtab-demo-") as scratch, display:
        folder = (out or Path(scratch)).absolute()
        display.event("fault", f"simulated storage takes {_LATENCY_SECONDS}s for each sample")
        injector = _FaultInjector(display, kill_step=steps * 2 // 5)
        job = _demo_job(folder / "checkpoints", data, steps, gpu)
        job.status = status = backend.run(job, folder, injector)
    if status.phase is Phase.SUCCEEDED:
        display.summarise(status.goodput)
    typer.echo(f"The report is in {save_report(render(job, local=True), out)}")
    raise typer.Exit(report_outcome(status))


def save_report(page: str, out: Path | None) -> Path:
    """Write the page to a new file in `out` or the current folder, or else in a temporary one."""
    with contextlib.suppress(OSError):
        return _write_new(page, out / "report" if out else Path("trimtab-demo").absolute())
    try:
        return _write_new(page, Path(tempfile.mkdtemp(prefix="trimtab-demo-")) / "report")
    except OSError as error:
        raise CliError(f"cannot write the report: {error.strerror}") from None


def _write_new(page: str, stem: Path) -> Path:
    """Write to STEM.html, or to the first of STEM-2.html and so on that does not exist."""
    path, numbers = Path(f"{stem}.html"), itertools.count(2)
    while True:
        with contextlib.suppress(FileExistsError), path.open("x", encoding="utf-8") as file:
            file.write(page)
            return path.absolute()
        path = Path(f"{stem}-{next(numbers)}.html")


def _demo_job(checkpoints: Path, data: Path | None, steps: int, gpu: bool) -> TrainingJob:
    command = [sys.executable, "-m", "trimtab.examples.gpt_elastic"]
    command += [f"--steps={steps}", f"--latency={_LATENCY_SECONDS}"]
    command += [f"--data={data.absolute()}"] if data else []
    command += ["--share-gpus"] if gpu else []
    hidden = [{"name": f"{name}_VISIBLE_DEVICES", "value": ""} for name in ("CUDA", "HIP")]
    container = {
        "name": "trainer",
        "command": [word.replace("$", "$$") for word in command],
        "env": [] if gpu else hidden,
    }
    spec = Spec(
        nodes=_REPLICAS,
        processes_per_node=_TENSOR_PARALLEL_SIZE,
        tensor_parallel=TensorParallel(size=_TENSOR_PARALLEL_SIZE, min_size=1),
        checkpoint=Checkpoint(path=str(checkpoints)),
        template={"spec": {"containers": [container]}},
    )
    return TrainingJob(metadata=Metadata(name="demo"), spec=spec)


class _FaultInjector:
    """Follows the script's output, as a user would, and kills a worker once."""

    def __init__(self, display: DemoDisplay, kill_step: int) -> None:
        self._display, self._kill_step = display, kill_step
        self._victim: int | None = None

    def on_output(self, line: str) -> None:
        if started := _STARTED.match(line):
            rank, pid = map(int, started.groups())
            self._display.event("script", f"rank {rank} (pid {pid}) has joined")
            if rank == _VICTIM_RANK:
                self._victim = pid
        elif progress := _STEP.match(line):
            step = int(progress[2]) + 1
            survivor = int(progress[1]) != _VICTIM_RANK
            self._display.step(step, float(progress[3]), by_survivor=survivor)
            if step >= self._kill_step and self._victim and not self._display.fault_at:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._victim, signal.SIGKILL)
                self._display.fault(f"kill -9 {self._victim} (rank {_VICTIM_RANK}) at step {step}")

    def on_status(self, before: Status, after: Status) -> None:
        self._display.phase = after.phase
        if after.performance and after.bottleneck != before.bottleneck:
            evidence = after.performance.evidence
            self._display.event("trimtab", f"the bottleneck is {after.bottleneck}: {evidence}")
        for decision in after.decisions_since(before):
            self._display.event("trimtab", f"{decision.headline}: {decision.message}")
