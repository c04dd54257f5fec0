"""Check Trimtab on this machine's GPUs, with this Python's torch."""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.gpu import environment, runner
from tests.gpu.catalog import CHECKS, TOTAL_SECONDS
from tests.gpu.record import Record

_SET_UP_SECONDS = 90  # for each of its two steps
_TAIL_LINES = 30
_PYTEST = ["-m", "pytest", "-qs", "--tb=short", f"--config-file={os.devnull}", "--rootdir=."]


def parse_arguments():
    names, cores = [check.name for check in CHECKS], len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(prog="tests.gpu", description=__doc__)
    add = parser.add_argument
    add("only", nargs="*", metavar="CHECK", help=f"by default all: {' '.join(names)}")
    add("--out", type=Path, default=Path("runs/gpu"), help="for the record, and failures' logs")
    add("--stand-in", action="store_true", help="use a simulated GPU")
    add("--parallel", type=int, default=min(max(cores // 4, 2), 4), help="checks at a time")
    add("--time-factor", type=float, default=1, help="multiply every time limit")
    options = parser.parse_args()
    if unknown := set(options.only) - set(names):
        parser.error(f"there is no check {min(unknown)}; choose from {' '.join(names)}")
    if options.parallel < 1 or not options.time_factor > 0:
        parser.error("--parallel and --time-factor must be positive")
    return options


def set_up(scratch, options):
    """Return the checks' Python and variables, and a description of the machine."""
    folder = scratch / "venv"
    python, variables = environment.create(folder), environment.variables(folder)
    if options.stand_in:
        from tests import standin

        variables |= standin.environment()

    def run(arguments, advice):
        log, seconds = scratch / "set-up.log", _SET_UP_SECONDS * options.time_factor
        if (outcome := runner.Command(arguments, variables, log, seconds).wait()) != runner.PASSED:
            sys.exit(f"{tail(log)}\nThe set-up {outcome.lower()}. {advice}")

    describe = [python, "-m", "tests.gpu.record", scratch / "machine"]
    run(describe, "Choose a Python with PYTHON=..., or simulate a GPU with ARGS=--stand-in")
    version = "{}.{}".format(*sys.version_info)
    advice = f"With no network, bring the folder that `make gpu-wheels GPU_PYTHON={version}` makes"
    run(environment.install_command(python), advice)
    return python, variables, (scratch / "machine").read_text()


def tail(log):
    return "\n".join(log.read_text(errors="replace").splitlines()[-_TAIL_LINES:])


def run_checks(scratch, options):
    began, out = time.monotonic(), options.out
    checks = [check for check in CHECKS if check.name in options.only or not options.only]
    out.mkdir(parents=True, exist_ok=True)
    for name in ("record.txt", *(f"{check.name}.log" for check in CHECKS)):
        (out / name).unlink(missing_ok=True)  # an earlier run's
    python, variables, machine = set_up(scratch, options)
    record = Record(out / "record.txt", machine, checks, began)

    def start(check):
        own = ["-p", "no:cacheprovider", f"--basetemp={scratch / check.name}"]
        arguments = [python, *_PYTEST, *own, f"tests/gpu/checks/{check.tests}"]
        seconds = check.seconds * options.time_factor
        return runner.Command(arguments, variables, out / f"{check.name}.log", seconds)

    def report(check, outcome, seconds):
        record.add(check.name, outcome, seconds)
        if seconds is None:
            return
        print(record.line(check.name), flush=True)
        log = out / f"{check.name}.log"
        if outcome == runner.PASSED:
            log.unlink()
        else:
            print(f"{tail(log)}\nThe rest is in {log}", flush=True)

    try:
        deadline = began + TOTAL_SECONDS * options.time_factor
        runner.run_all(checks, start, options.parallel, deadline, report)
    finally:
        print(f"\n{record}This record is in {out / 'record.txt'}")
    return record.passed


def main():
    options = parse_arguments()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="trimtab-", ignore_cleanup_errors=True) as scratch:
        sys.exit(not run_checks(Path(scratch), options))


if __name__ == "__main__":
    main()
