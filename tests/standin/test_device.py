"""Each strictness of the stand-in device can trip, and torch's own tools work on it."""

import copy
import io
import os

import pytest
import torch
from torch import nn

from tests.standin import ranks

pytestmark = pytest.mark.slow
GPU, MIB = torch.device("standin:0") if "STANDIN_DEVICES" in os.environ else None, 1 << 20


def test_the_device_is_as_strict_as_cuda():
    assert ranks.launch(1, _check_all, process_group=False, devices=2) == [0]


def _check_all():
    for check in (_contexts, _mixing, _training, _random_numbers, _memory, _pinning, _streams):
        check(torch.standin)


def _contexts(gpu):
    assert torch.accelerator.is_available()
    assert gpu.opened() == []
    side = gpu.Stream(torch.device("standin:1"))
    torch.ones(2, device="standin:1").sum().item()
    assert gpu.opened() == [1]
    with gpu.stream(side):
        assert gpu.current_device() == 1
    assert gpu.opened() == [0, 1]
    if not (child := os.fork()):
        try:
            torch.ones(1, device=GPU)
        except RuntimeError as error:
            os._exit(7 if "forked subprocess" in str(error) else 1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def _mixing(gpu):
    values = torch.arange(3.0, device=GPU)
    assert (values * torch.tensor(2))[torch.tensor([2, 1])].tolist() == [4, 2]
    for other in (torch.ones(3), torch.ones(3, device="standin:1")):
        with pytest.raises(RuntimeError, match="same device"):
            values + other
    with pytest.raises(RuntimeError, match="same device"):
        torch.tensor(0.0).add_(values.sum())
    with pytest.raises(RuntimeError, match="for generator"):
        values.normal_(generator=torch.Generator())


def _training(gpu):
    tied = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    tied[1].weight = weight = tied[0].weight
    assert tied.to(GPU)[0].weight is tied[1].weight is weight and weight.device == GPU
    plain = nn.Sequential(
        nn.Embedding(9, 8), nn.Conv1d(3, 3, 1), nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0)
    )
    moved, tokens = copy.deepcopy(plain).to(GPU), torch.randint(9, (4, 3))
    for model, inputs in ((plain, tokens), (moved, tokens.to(GPU))):
        model(inputs)[..., 0].sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        torch.optim.SGD(model.parameters(), 0.1).step()
    torch.save(moved.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))
    assert {tensor.device for tensor in saved.values()} == {GPU}
    torch.testing.assert_close(saved, plain.state_dict(), check_device=False)
    with torch.autocast("standin", torch.bfloat16):
        hidden = moved[2].linear1(torch.ones(8, device=GPU))
        assert (hidden.dtype, hidden.softmax(0).dtype) == (torch.bfloat16, torch.float32)
    hidden.sum().backward()
    torch.optim.AdamW(moved.parameters(), fused=True).step()


def _random_numbers(gpu):
    def draw():
        return nn.functional.dropout(torch.ones(64, device=GPU)).tolist()

    torch.manual_seed(1)
    host, state = torch.get_rng_state(), gpu.default_generators[0].get_state()
    first = draw()
    assert first != draw()
    gpu.set_rng_state(state)
    assert first == draw()
    assert torch.equal(host, torch.get_rng_state())


def _memory(gpu):
    gpu.empty_cache()
    gpu.set_total_memory(gpu.memory_reserved() + 4 * MIB)
    block = torch.empty(3 * MIB, dtype=torch.uint8, device=GPU)
    with pytest.raises(torch.OutOfMemoryError):
        block + 1
    del block
    assert gpu.mem_get_info()[0] == MIB
    gpu.empty_cache()
    assert gpu.mem_get_info()[0] >= 4 * MIB


def _pinning(gpu):
    before = gpu.pinned_bytes()
    assert torch.empty(5 * MIB, dtype=torch.uint8, pin_memory=True).is_pinned()
    assert gpu.pinned_bytes() - before == 8 * MIB
    ours, runtime = torch.empty(100), gpu.cudart()
    assert [runtime.cudaHostRegister(ours.data_ptr(), 400, 0) for _ in range(2)] == [0, 712]
    assert ours.is_pinned()
    assert gpu.pinned_bytes() - before == 8 * MIB + 400
    assert [runtime.cudaHostUnregister(ours.data_ptr()) for _ in range(2)] == [0, 713]
    assert not ours.is_pinned()


def _streams(gpu):
    host, values, side = torch.ones(1).pin_memory(), torch.zeros(1, device=GPU), gpu.Stream()
    with gpu.stream(side):
        values.copy_(host, non_blocking=True)
    assert values.item() == 0
    gpu.current_stream().wait_stream(side)
    assert values.item() == 1

    end = gpu.hang()
    host.copy_(values + 1, non_blocking=True)
    copied = gpu.current_stream().record_event()
    assert (copied.query(), host.item()) == (False, 1)
    end()
    assert (copied.query(), host.item()) == (True, 2)

    start, stop = gpu.Event(enable_timing=True), gpu.Event(enable_timing=True)
    start.record()
    gpu._sleep(20_000_000)
    stop.record()
    gpu.synchronize()
    assert start.elapsed_time(stop) >= 20

    gpu.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        values.item()
