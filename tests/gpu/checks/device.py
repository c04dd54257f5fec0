"""What one process asks of its GPU: the loader's stream, the profiler's events, NVML, the probe."""

import asyncio
import contextlib
import subprocess
from pathlib import Path

import pynvml
import pytest
import torch

import trimtab
from tests.agent.metrics import conftest as fake_nvml
from tests.data.datasets import Calls, micro_batches
from tests.data.test_device import moved
from tests.local.runs import write
from trimtab import devices
from trimtab.agent.metrics.monitor import MetricsMonitor
from trimtab.data.loader import Loader
from trimtab.probe import processors
from trimtab.protocol import Report

ELEMENTS, STEPS = 2**20, 12
SMALL_PROBE = """
    import sys
    from trimtab.probe import matmul

    matmul.multiply.__defaults__ = (64,)
    matmul.main(int(sys.argv[1]))
"""


class TestLoader:
    @pytest.mark.parametrize("num_workers", [0, 2])
    @pytest.mark.parametrize("delay_cycles", [0, 10**7])
    def test_batches_are_whole_and_nothing_synchronises(self, gpu, num_workers, delay_cycles):
        """Prompt compute would outrun a copy, and late compute would find its memory used again."""
        dataset, sums = Calls(lambda index: torch.full((ELEMENTS,), index)), []
        loader = Loader(dataset, 2, shuffle=False, num_workers=num_workers, device=gpu)
        with contextlib.ExitStack() as stack:
            stack.callback(loader.close)
            devices.module(gpu).set_sync_debug_mode("error")
            stack.callback(devices.module(gpu).set_sync_debug_mode, "default")
            for step in range(STEPS):
                for batch in micro_batches(loader, step, 0, 1, 1):
                    devices.module(gpu)._sleep(delay_cycles)
                    sums.append(batch.sum())
        assert torch.stack(sums).tolist() == [index * ELEMENTS for index in range(2 * STEPS)]

    def test_tensors_reach_a_gpu(self, gpu):
        batch = [torch.arange(6), torch.arange(3).expand(2, 3), torch.ones(1, device=gpu)]
        for before, after in zip(batch, moved(batch, gpu), strict=True):
            assert after.device == gpu
            assert after.tolist() == before.tolist()


def test_profiler(gpu):
    """The host leaves a slow pass at once, and waits later. Only events put the time right."""
    model, cycles = torch.nn.Linear(4, 1).to(gpu), 4 * 10**8
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run = trimtab.join(model, optimizer, torch.ones(8, 4), global_batch_size=2)
    for step in run.steps(7):
        with step:
            for batch in step.micro_batches():
                devices.module(gpu)._sleep(cycles)
                step.backward(model(batch).mean())
            step.commit()
    profile = run._session.profile()
    [split] = profile.splits
    assert profile.device == devices.module(gpu).get_device_name(gpu)
    assert split.compute > max(cycles / 4e9, split.communication, split.optimizer, split.other)
    assert 0.5 < sum(vars(split).values()) / max(profile.step_seconds) < 1.5


def test_nvml(gpu, simulated, tmp_path, monkeypatch):
    """The agent reads the GPU that torch uses, while that multiplies matrices."""
    if simulated:
        source, library = Path(fake_nvml.__file__).with_name("nvml.c"), "libnvidia-ml.so.1"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / library, source], check=True)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
        monkeypatch.setenv("FAKE_NVML", str(tmp_path))
        uuid, size, activities = fake_nvml.Board.uuid(0), 64, ["sm_activity", "memory_bandwidth"]
    else:
        uuid, size = f"GPU-{torch.cuda.get_device_properties(gpu).uuid}", 8192
        activities = ["sm_activity", "tensor_activity", "memory_bandwidth"] * has_gpm(uuid)
    matrix = torch.randn(size, size, dtype=torch.float16, device=gpu)

    async def read_under_load():
        monitor = MetricsMonitor("127.0.0.1", 1, 1, lambda: None)
        running = asyncio.create_task(monitor.run())
        while True:
            assert not running.done(), "the agent found no GPU: is it partitioned?"
            (matrix @ matrix).sum().item()
            await asyncio.sleep(0.001)
            for seen in getattr(monitor.amend(Report()).vitals, "gpus", ()):
                if all(getattr(seen, name) is not None for name in ("clock_mhz", *activities)):
                    return seen

    print(seen := asyncio.run(read_under_load()))
    assert seen.uuid == uuid
    assert seen.model and not (seen.broken or seen.xids or seen.uncorrectable_errors)
    assert 200 < seen.clock_mhz < 5000
    for name in activities:
        assert 0 < getattr(seen, name) <= 1, name


def has_gpm(uuid):
    """Whether NVML can measure activity, as it can from Hopper on."""
    pynvml.nvmlInit()
    with contextlib.suppress(pynvml.NVMLError):
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        return bool(pynvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice)
    return False


def test_probe(simulated, tmp_path, monkeypatch):
    if simulated:  # a CPU would take minutes
        monkeypatch.setattr(processors, "_SCRIPT", write(tmp_path / "small.py", SMALL_PROBE))
    gpus = devices.gpus()
    results, problem = processors.measure_gpus(len(gpus))
    assert problem is None
    for gpu, result in zip(gpus, results, strict=True):
        assert (result.error, result.wrong) == (None, False)
        assert result.model == devices.module(gpu).get_device_name(gpu)
        assert (0 if simulated else 1e12) < result.flops < 1e16
