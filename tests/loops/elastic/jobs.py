"""Run a scenario under `trimtab run`, and hold what comes of it to the promise."""

import itertools
import os
from pathlib import Path

import pytest
import torch

from tests.local.runs import Run
from tests.loops.elastic import recipe
from tests.loops.elastic.scenario import journal
from trimtab_operator.api.status import Phase

_PATHS = filter(None, [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH")])
ENVIRONMENT = {"PYTHONPATH": os.pathsep.join(_PATHS), "OMP_NUM_THREADS": "1"}
SCRIPT = ["-m", "tests.loops.elastic.train"]
PATIENT = {"maxRetries": 20}  # faults in a recovery come with no progress between them


class Job(Run):
    def __init__(self, folder, scenario, command=("python", *SCRIPT), **spec):
        scenario.write(folder)
        self.scenario = scenario
        super().__init__(folder, command, env=ENVIRONMENT, **spec)

    def journal(self, *events):
        return journal(self.folder, *events)

    def wait_for_fault(self, number):
        def fired():
            return any(entry["number"] == number for entry in self.journal("fault"))

        self.wait_for(fired, f"fault {number}")

    def succeed(self, restarts=0, rolled_back=False):
        """Wait for the end, and check all that every job must get right."""
        status, scenario = self.wait(), self.scenario
        assert (status.phase, self.process.returncode) == (Phase.SUCCEEDED, 0)
        fired = sorted(entry["number"] for entry in self.journal("fault"))
        assert fired == list(range(len(scenario.faults)))
        assert status.restarts == restarts
        assert {entry["gpu"] for entry in self.journal("join")} == {scenario.gpu}
        assert "must make the same calls" not in self.output
        steps = scenario.steps if scenario.break_after is None else scenario.break_after + 1
        assert_trained(self.folder, steps)
        if not (restarts or rolled_back):
            assert_no_step_lost(self.folder)
        return status


def assert_trained(folder, steps):
    recipe.assert_weights(torch.load(folder / "weights.pt"), steps)
    truth, commits = recipe.oracle(steps), journal(folder, "commit")
    assert {commit["step"] for commit in commits} == set(range(steps))
    taken = {(e["plan"], e["step"], e["rank"]): e["samples"] for e in journal(folder, "samples")}
    for commit in commits:
        plan, step = commit["plan"], commit["step"]
        samples = [index for rank, *_ in commit["replicas"] for index in taken[plan, step, rank]]
        assert samples == recipe.indices(step)
        assert commit["loss"] == pytest.approx(truth.losses[step], abs=1e-9)
        assert commit["norm"] == pytest.approx(truth.norms[step], abs=1e-9)
    for entry in journal(folder, "evaluation"):
        assert entry["loss"] == pytest.approx(truth.evaluations[entry["steps"]], abs=1e-9)
    leaders = [(commit["plan"], commit["step"]) for commit in commits if commit["leader"]]
    assert len(leaders) == len(set(leaders))


def assert_no_step_lost(folder):
    """Only the step in hand is ever done again."""
    newest = 0
    for entry in journal(folder, "samples"):
        assert entry["step"] >= newest - 1, f"went back from step {newest}: {entry}"
        newest = max(newest, entry["step"])
    commits = [(entry["pid"], entry["step"]) for entry in journal(folder, "commit")]
    assert len(commits) == len(set(commits))


def sizes(job):
    """The size of the group that committed each step."""
    return list({entry["step"]: entry["size"] for entry in job.journal("commit")}.values())


def widths(job):
    """The replicas that the job has trained with, in their order."""
    shapes = ("+".join(str(len(each)) for each in e["replicas"]) for e in job.journal("commit"))
    return [shape for shape, _ in itertools.groupby(shapes)]
