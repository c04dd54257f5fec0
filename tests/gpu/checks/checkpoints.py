"""State goes from the device to disk through pinned memory, and comes back."""

import psutil
import torch

from tests.gpu.checks import ranks, training
from tests.local.runs import Run
from tests.loops.elastic import recipe, train_managed
from tests.loops.elastic.jobs import ENVIRONMENT
from tests.loops.elastic.scenario import journal
from trimtab import devices
from trimtab.checkpoint.staging import HostBuffer
from trimtab.state.capture import Slice
from trimtab_operator.api.status import Phase

PINNED_BYTES = 136 << 20  # torch's own pinning would take 256 MiB, and keep them


def train(device, folder, first, last):
    for loop in (training.elastic, training.tensor_parallel, training.ddp, training.fsdp2):
        weights, taken = loop(device, torch.float64, last, checkpoint_path=folder / loop.__name__)
        assert taken == list(range(first, last))
        if last == training.STEPS:
            training.assert_plain(loop.__name__, weights, torch.float64)


def stage(buffer, tensor):
    [(_, staged)] = buffer.stage([("x", Slice(tensor, tensor.shape, (0,)))])
    return staged.tensor


class TestCheckpoints:
    def test_new_processes_resume_each_loop(self, tmp_path):
        ranks.launch(2, train, tmp_path, 0, 2)
        ranks.launch(2, train, tmp_path, 2, training.STEPS)

    def test_staging_awaits_the_device_and_pins_only_what_it_needs(self, gpu):
        def resident():
            return psutil.Process().memory_info().rss

        source, buffer = torch.zeros(PINNED_BYTES // 4, dtype=torch.int32, device=gpu), HostBuffer()
        stage(HostBuffer(), source[:1].fill_(1))  # the first use loads code
        devices.module(gpu)._sleep(1)
        before = resident()
        staged = stage(buffer, source)
        assert staged.is_pinned()
        assert 0.8 < (resident() - before) / PINNED_BYTES < 1.2
        devices.module(gpu)._sleep(10**8)
        staged = stage(buffer, source.fill_(7))
        assert staged[-1] == staged.min() == staged.max() == 7
        del staged, buffer
        assert (resident() - before) / PINNED_BYTES < 0.2


def test_restart(tmp_path):
    """A Managed job's worker is killed, and its peer is left in a collective.

    It goes on from a snapshot that was copied on the side stream, and not from the checkpoint.
    """
    command = ["python", "-m", train_managed.__name__, "--gpu"]
    steps, kept = train_managed.STEPS, train_managed.SAVED
    spec = {"processesPerNode": 2, "checkpoint": {"path": "saved"}}
    spec["remediation"] = {"snapshots": "EveryStep"}
    with Run(tmp_path, command, env=ENVIRONMENT, **spec) as run:
        run.wait_for_status(lambda status: status.checkpoint and status.checkpoint.step == kept)
        (tmp_path / "release").touch()
        status = run.wait()
    assert (status.phase, status.restarts, status.step) == (Phase.SUCCEEDED, 1, steps)
    committed = [entry["step"] for entry in journal(tmp_path, "commit")]
    assert committed in [[*range(kept + 2), *range(kept + back, steps)] for back in (1, 2)]
    recipe.assert_weights(torch.load(tmp_path / "weights.pt"), steps)
