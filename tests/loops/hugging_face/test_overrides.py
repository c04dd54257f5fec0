"""A Trainer's own `compute_loss` and `training_step` are judged by what they do."""

import itertools

import pytest
import torch
from transformers import Trainer

from tests.loops.hugging_face import recipe
from tests.loops.hugging_face.ranks import Job, assert_same, outcome, plain


def with_loss(change):
    class Own(Trainer):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.calls, self.seen, self.average = 0, [], torch.ones(())
            self.weights = (1 / number for number in itertools.count(1))
            self.teacher = torch.nn.BatchNorm1d(1)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            self.calls += 1
            loss = super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
            self.seen.append(self.accelerator.gather(loss.detach()).mean().item())
            self.log({"seen": self.seen[-1]})
            return change(self, loss)

    return Own


def with_step(step):
    class Own(Trainer):
        def training_step(self, *arguments):
            return step(super().training_step, *arguments)

    return Own


def in_a_context(stock, *arguments):
    with torch.autograd.graph.save_on_cpu():
        return stock(*arguments)


def then_clip(stock, model, *rest):
    loss = stock(model, *rest)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    return loss


def gathered_in_backward(own, loss):
    term = loss * own.accelerator.gather(loss.detach()).mean()
    return loss + term - term.detach()


def taught(own, loss):
    own.teacher(torch.stack([loss.detach(), 2 * loss.detach()])[:, None])
    return loss / own.teacher.running_var.item()


OTHERS = "depends on other ranks or on earlier micro-batches"
MORE = "does more than call the Trainer's"
CASES = {
    "metrics": (with_loss(lambda own, loss: loss), ""),
    "context": (with_step(in_a_context), ""),
    "gathered": (with_loss(lambda own, loss: loss / own.seen[-1]), OTHERS),
    "gathered in backward": (with_loss(gathered_in_backward), OTHERS),
    "warm-up": (with_loss(lambda own, loss: loss * (2 if own.calls > 100 else 1)), OTHERS),
    "history": (with_loss(lambda own, loss: loss / len(own.seen)), OTHERS),
    "average": (with_loss(lambda own, loss: loss / own.average.mul_(1.1).item()), OTHERS),
    "rank": (with_loss(lambda own, loss: loss * (1 + own.args.process_index)), OTHERS),
    "size": (with_loss(lambda own, loss: loss * own.args.world_size), OTHERS),
    "unscaled": (with_loss(lambda own, loss: loss / own.accelerator.num_processes), "not scale"),
    "schedule": (with_loss(lambda own, loss: loss / (1 + own.state.global_step)), "with the step"),
    "iterator": (with_loss(lambda own, loss: loss * next(own.weights)), "Trainer's weights"),
    "teacher": (with_loss(taught), "changes the model"),
    "clipped": (with_step(then_clip), MORE),
    "twice": (with_step(lambda stock, *given: [stock(*given), stock(*given)][0]), MORE),
    "other items": (with_step(lambda stock, model, inputs, _: stock(model, inputs, 1)), MORE),
}


@pytest.mark.parametrize(("kind", "reason"), CASES.values(), ids=CASES)
def test_the_trial_finds_what_ties_a_micro_batch_to_its_rank_and_leaves_no_trace(
    tmp_path, caplog, kind, reason
):
    arguments = {"kind": kind, "model": lambda: recipe.Coupled(lambda *_: 0), "max_steps": 2}
    job = Job(tmp_path, **arguments).train()
    assert job.session.capabilities.resizes == (not reason)
    assert job.session.profile().independent_samples == (not reason)
    assert reason in caplog.text
    assert_same(outcome(job.trainer), plain(tmp_path / "plain", **arguments))
    if hasattr(job.trainer, "calls"):
        logged = sum("seen" in each for each in job.trainer.state.log_history)
        assert job.trainer.calls == len(job.trainer.seen) == logged == 6
