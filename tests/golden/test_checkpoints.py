"""A release's checkpoints resume here, and end where that release's undisturbed run did."""

import json
import shutil

import pytest

from tests.golden import trainer, training
from tests.golden.training import SAVED, STEPS

OTHER_SEED = 1  # so that weights which are not loaded show


def expected(release, name):
    return json.loads((release / f"{name}.json").read_text())


@pytest.mark.parametrize(
    ("writer", "reader", "world"),
    [
        *((loop, loop, 2) for loop in training.LOOPS),
        ("tensor-parallel", "join", 1),
        ("fsdp2", "ddp", 1),
    ],
)
def test_a_checkpoint_resumes_on_the_next_samples(release, copy, writer, reader, world):
    folder, whole = copy(f"checkpoints/{writer}"), expected(release, "checkpoints/undisturbed")
    outcome = training.train(reader, world, folder, STEPS, OTHER_SEED)
    assert outcome["samples"] == {str(n): whole["samples"][str(n)] for n in range(SAVED, STEPS)}
    assert outcome["tally"] == whole["tally"]
    assert outcome["weights"] == pytest.approx(whole["weights"], rel=0, abs=1e-12)


def test_samples_come_in_the_same_order_and_with_the_same_seeds(release):
    assert training.draws() == expected(release, "draws")


@pytest.mark.parametrize(("lost", "first"), [(None, SAVED + 1), ("_trimtab", SAVED)])
def test_a_trainer_resumes_from_our_checkpoint_or_from_its_own(release, copy, lost, first):
    folder, whole = copy("trainer/terminated"), expected(release, "trainer/undisturbed")
    if lost:
        shutil.rmtree(folder / lost)
    outcome = trainer.train(folder, OTHER_SEED)
    assert outcome["steps"] == list(range(first, trainer.STEPS + 1))
    assert outcome["weights"] == pytest.approx(whole["weights"], rel=0, abs=1e-12)


def test_a_trainer_that_a_callback_stopped_takes_no_further_step(release, copy):
    outcome = trainer.train(copy("trainer/stopped"), OTHER_SEED)
    assert outcome == {"steps": [], "weights": expected(release, "trainer/stopped")["weights"]}
