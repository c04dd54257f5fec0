"""The end of a Managed script, where torch can deadlock, and an error can get lost."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist

import trimtab
from tests.loops.managed.test_run import build
from tests.ranks import launch
from trimtab.runtime.default_group import DefaultGroup

pytestmark = pytest.mark.slow


def end_a_script():
    model, *_ = build("ddp")
    DefaultGroup().all_reduce([0])
    group, ddp = weakref.ref(dist.group.WORLD), weakref.ref(model)
    dist.destroy_process_group()
    del model
    gc.collect()
    assert ddp() is None and group() is not None


def test_the_group_is_not_destroyed_with_the_model():
    """That would join gloo's threads under the GIL, which one of them may be waiting for."""
    assert launch(1, end_a_script) == [0]


class Unreadable(list):
    def __getitem__(self, index):
        if index == 5:
            raise KeyError("a bad row")
        return torch.ones(2)


def test_an_error_from_the_loop_over_micro_batches_is_no_break(tmp_path):
    """Both come at a FOR_ITER. A break would vote with the peers, and so hide the error."""
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"global_batch_size": 2, "shuffle": False, "checkpoint_path": tmp_path}
    run = trimtab.manage(model, optimizer, Unreadable(range(8)), **options)
    with pytest.raises(KeyError, match="a bad row"):
        for step in run.steps(4):
            for batch in step.micro_batches():
                step.scale(model(batch).mean()).backward()
            optimizer.step()
    assert not list(tmp_path.glob("step-*"))
