"""What every job of the soak trains, and the same training in one plain process."""

import contextlib

import torch
from torch import nn
from torch.utils.data import default_collate

from tests.loops.elastic import recipe
from tests.loops.elastic.scenario import note
from trimtab.pod.snapshot_link import Link
from trimtab.snapshots.reading import Snapshot


class Trail:
    """Part of the state: the Plan that committed each step. It goes back with the rest."""

    def __init__(self):
        self.steps = []

    def state_dict(self):
        return {"steps": list(self.steps)}

    def load_state_dict(self, state):
        self.steps = list(state["steps"])


def build():
    """The recipe's rate dies away, and would hide a late fault. This one keeps changing."""
    model, _, _ = recipe.build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.001, eps=0.01)
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 + n % 7 / 7)


def collate(data, indices):
    return default_collate([data[index] for index in indices])


def labelled(batch):
    """The samples that a gradient depends on."""
    return batch["index"][(batch["labels"] != recipe.IGNORED).any(1)].tolist()


def update(model, optimizer, scheduler):
    nn.utils.clip_grad_norm_(model.parameters(), recipe.MAX_NORM)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()


def mark_snapshots(reach):
    """Have `reach` called as a part is about to be mirrored, and as one is read. Note each part."""
    ask, read, own_pod = Link.ask, Snapshot.read, []

    def asking(link, verb, **arguments):
        if verb == "seal":
            reach("mirror")
        answer = ask(link, verb, **arguments)
        if verb == "begin":
            own_pod[:] = answer[1]
        elif verb == "seal":
            note("snapshot", step=arguments["part"].step, holder=own_pod, part=arguments["part"])
        return answer

    def reading(*arguments):
        reach("fetch")
        return read(*arguments)

    Link.ask, Snapshot.read = asking, reading


@contextlib.contextmanager
def one_thread():
    """On a busy machine, several spend most of their time waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@one_thread()
def alone(steps):
    """The final weights, and each step's samples."""
    (model, optimizer, scheduler), data, samples = build(), recipe.dataset(), []
    for step in range(steps):
        batch = collate(data, recipe.indices(step))
        model(batch).backward()
        update(model, optimizer, scheduler)
        samples.append(labelled(batch))
    return dict(model.state_dict()), samples
