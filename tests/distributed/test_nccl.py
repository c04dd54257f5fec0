"""`NcclCommunicator` against NCCL's contract, on the stand-in. A deadlock gives exit code None."""

import gc
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.standin import ranks
from trimtab.distributed import collectives, forming, nccl
from trimtab.distributed.communicator import Interrupted
from trimtab.errors import Fatal
from trimtab.loops.elastic import transfer
from trimtab.parallel.data import gradients
from trimtab.parallel.tensor.sharding import Sharding
from trimtab.protocol import Pace
from trimtab.worker.watchdog import Watchdog, WatchdogPhase


def on_ranks(world, function, *arguments, **env):
    return ranks.launch(world, function, *arguments, process_group=False, seconds=30, env=env)


def address():
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def signals():
    """A store of the test's own, by which ranks take turns."""
    return dist.PrefixStore("test", dist.TCPStore(*address()))


def form(name="outer", size=None, parent=None):
    forming.select_device(ranks.device())
    size = size or int(os.environ["WORLD_SIZE"])
    group = forming.new_group(ranks.rank(), size, ranks.device(), forming.NO_TIMEOUT)
    if parent:
        parent.attach_subgroup(group)
    forming.form_group(group, address(), name, lambda: None)
    return group


def ones(count=4):
    return torch.ones(count, device=ranks.device())


def free_memory():
    gc.collect()
    torch.standin.empty_cache()
    return torch.standin.mem_get_info()[0]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def abort_with_both_waiting(through_subgroup):
    forming.select_device(ranks.device())
    before = free_memory()
    outer = form()
    inner = form("inner", parent=outer)
    outer.wait()
    if ranks.rank():
        signals().wait(["formed"])
        die()
    signals().set("formed", "")
    inner.all_reduce(ones())
    outer.all_reduce(ones())
    hung_kernel = torch.standin.hang()
    (inner if through_subgroup else outer).interrupt()  # It returns, although no abort can end.
    assert outer.broken and inner.broken
    hung_kernel()
    outer.close()
    assert free_memory() == before


@pytest.mark.slow
@pytest.mark.parametrize("through_subgroup", [False, True])
def test_a_group_and_its_subgroup_abort_together_and_hold_nobody_up(through_subgroup):
    assert on_ranks(2, abort_with_both_waiting, through_subgroup) == [0, -signal.SIGKILL]


def receive_weights(group, weights):
    transfer._fill(group, [weights], donors=[1])


def gather(group, _):
    collectives.all_gather(group, [7, 8])


def add(group, _):
    group.all_reduce(ones())
    group.wait()


def add_in_subgroup(group, _):
    group._subgroup.all_reduce(ones())
    group._subgroup.wait_on_stream()
    add(group, _)


def hear_of_a_peers_abort():
    """Each time, rank 1 aborts in the middle of a collective that has gone well before."""
    for operation in receive_weights, gather, add, add_in_subgroup:
        group = form(operation.__name__)
        form(f"inner {operation.__name__}", parent=group)
        operation(group, ones())
        weights, turn = ones() * (5 + ranks.rank()), operation.__name__
        if ranks.rank():
            signals().wait([turn])
            torch.standin.tear_collective()
            threading.Timer(0.1, group.interrupt).start()
        else:
            signals().set(turn, "")
        with pytest.raises(Interrupted):
            operation(group, weights)
        group.close()
        assert weights.tolist() == [5 + ranks.rank()] * 4


@pytest.mark.slow
@pytest.mark.parametrize("outcome", ["untouched", "missing", "replay", "head", "tail"])
def test_the_stale_bytes_of_a_peers_abort_are_never_accepted(outcome):
    assert on_ranks(2, hear_of_a_peers_abort, STANDIN_PEER_ABORT=outcome) == [0, 0]


def lose_a_peer_in_set_up(call):
    forming.select_device(ranks.device())
    before = free_memory()
    group = forming.new_group(ranks.rank(), 3, ranks.device(), forming.NO_TIMEOUT)
    if ranks.rank() == 2:
        setattr(dist.ProcessGroupNCCL, call, lambda *_: signals().set("dying", "") or die())
    else:
        threading.Thread(target=interrupt_after_the_death, args=(group,)).start()
    with pytest.raises(Interrupted):
        forming.form_group(group, address(), "first", lambda: None)
    group.close()
    waiting = group._aborting.is_alive()
    survivors = form("second", size=2)
    assert collectives.all_gather(survivors, [ranks.rank()]) == [[0], [1]]
    assert waiting, "close() waited for the thread that is stuck in NCCL"
    survivors.close()
    group._aborting.join()
    assert free_memory() == before


def interrupt_after_the_death(group):
    """Wait until the forming thread has been inside NCCL for a while."""
    signals().wait(["dying"])
    while group._in_nccl.acquire(timeout=0.3):
        group._in_nccl.release()
        time.sleep(0.01)
    group.interrupt()


@pytest.mark.slow
@pytest.mark.parametrize("call", ["eager_connect_single_device", "alltoall_base"])
def test_a_death_in_set_up_delays_no_new_group_and_leaks_no_communicator(call):
    codes = on_ranks(3, lose_a_peer_in_set_up, call, TORCH_NCCL_NONBLOCKING_TIMEOUT="3")
    assert codes == [0, 0, -signal.SIGKILL]


def lose_a_peer_before_its_first_exchange():
    group = form()
    if ranks.rank():
        signals().wait(["formed"])
        die()
    signals().set("formed", "")
    threading.Timer(0.2, group.interrupt).start()
    with pytest.raises(Interrupted):
        transfer._fill(group, [ones()], donors=[1])
    group.close()


@pytest.mark.slow
def test_no_collective_has_to_connect_where_it_could_not_be_interrupted():
    assert on_ranks(2, lose_a_peer_before_its_first_exchange) == [0, -signal.SIGKILL]


def form_with_a_full_cache():
    forming.select_device(ranks.device())
    torch.empty(free_memory() - (4 << 20), dtype=torch.uint8, device=ranks.device())
    assert collectives.all_gather(form(), [1]) == [[1], [1]]


@pytest.mark.slow
def test_a_group_forms_although_torch_has_cached_all_memory():
    assert on_ranks(2, form_with_a_full_cache, STANDIN_MEMORY=str(64 << 20)) == [0, 0]


def form_on_a_wrong_interface():
    if ranks.rank():  # It waits for rank 0's unique id, which never comes.
        dist.TCPStore(*address()).set("outer/arrived/1", "")
        return
    with pytest.raises(Interrupted, match="no socket interface found"):
        form()
    assert os.environ["NCCL_DEBUG"] == "WARN"


@pytest.mark.slow
def test_a_failed_set_up_gives_nccls_cause():
    assert on_ranks(2, form_on_a_wrong_interface, NCCL_SOCKET_IFNAME="nowhere0") == [0, 0]


def hear_of_a_remote_error(in_subgroup):
    group = form()
    inner = form("inner", parent=group)
    if ranks.rank():
        signals().wait(["formed"])
        die()
    signals().set("formed", "")
    with pytest.raises(Interrupted, match="COMM_ERROR"):
        (inner if in_subgroup else group).all_reduce(ones())
        inner.wait_on_stream()
        group.wait()
    group.close()


@pytest.mark.slow
@pytest.mark.parametrize("in_subgroup", [False, True])
def test_an_error_that_nccl_reports_breaks_the_group(in_subgroup):
    codes = on_ranks(2, hear_of_a_remote_error, in_subgroup, STANDIN_TRANSPORT="sockets")
    assert codes == [0, -signal.SIGKILL]


def hang_one_gpu(how):
    group, watchdog, paces = form(), Watchdog(), []
    watchdog.timeout, watchdog.awaits_peers, group.on_poll = 0.3, group.awaits_peers, watchdog.tick
    end = torch.standin.hang() if ranks.rank() else lambda: None

    def judge():
        time.sleep(1)
        paces.append(watchdog.read()[0])
        signals().set(f"judged {ranks.rank()}", "")
        signals().wait(["judged 0", "judged 1"])
        end()

    watchdog.enter(WatchdogPhase.STEP, waiting=how == "polling")
    threading.Thread(target=judge).start()
    group.all_reduce(total := ones())
    if how == "polling":
        group.wait()
    else:  # as a script does that reads a value in the middle of a tensor-parallel pass
        group.wait_on_stream()
    assert total.tolist() == [2] * 4
    assert paces == [Pace.LATE if ranks.rank() else Pace.STUCK]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["polling", "blocked"])
def test_a_gpu_that_hangs_is_late_and_one_that_waits_for_it_is_not(how):
    assert on_ranks(2, hang_one_gpu, how) == [0, 0]


def reduce_for_a_late_peer():
    """Rank 1 is late for a step of many buckets, and rank 0's script synchronizes its GPU."""
    group = form()
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(6))).to(ranks.device())
    gradients._FIRST_BUCKET_BYTES = gradients._BUCKET_BYTES = 1
    nccl._MAX_QUEUED_JOBS, seen = 2, []
    reducer = gradients.GradientReducer(
        Sharding(model, torch.optim.SGD(model.parameters()), 1, None, None, 0)
    )
    before = group._launches

    def look():
        while group._launches < before + 3:
            time.sleep(0.01)
        time.sleep(0.3)
        seen.extend([group.awaits_peers(), group._launches - before])
        signals().set("seen", "")

    if ranks.rank():
        signals().wait(["seen"])
    else:
        threading.Thread(target=look).start()
    reducer.begin(group)
    reducer.backward(model(ones(2)).sum(), last=True)
    torch.standin.synchronize()
    reducer.reduce_remaining()
    reducer.owned_squared_norm()
    group.wait()
    assert ranks.rank() or seen == [True, 3]


@pytest.mark.slow
def test_buckets_that_wait_for_a_peer_count_as_waiting_and_never_fill_the_launch_queue():
    assert on_ranks(2, reduce_for_a_late_peer) == [0, 0]


def interleave_jobs_and_layers():
    """Were jobs on a thread, rank 0 would launch the layer's sum first, and rank 1 the job's."""
    outer = form()
    inner = form("inner", parent=outer)
    gradient, activation = ones(), ones()

    def job():
        time.sleep(0 if ranks.rank() else 0.2)
        outer.all_reduce(gradient)
        outer.wait_on_stream()

    outer.submit(job)
    time.sleep(0.2 if ranks.rank() else 0)
    inner.all_reduce(activation)
    inner.wait_on_stream()
    outer.wait_for_jobs()
    outer.wait()
    assert gradient.tolist() == activation.tolist() == [2] * 4


@pytest.mark.slow
def test_all_ranks_launch_on_both_communicators_in_one_order():
    assert on_ranks(2, interleave_jobs_and_layers) == [0, 0]


def announce():
    group = form()
    if ranks.rank():
        collectives.announce(group, [9])
    else:
        assert collectives.all_gather(group, [8]) == [[8], [9]]
        signals().set("heard", "")
    signals().wait(["heard"])


@pytest.mark.slow
def test_a_rank_that_does_not_wait_is_still_heard():
    assert on_ranks(2, announce) == [0, 0]


@pytest.mark.parametrize(
    ("version", "refused"),
    [
        ("2.5.1+cu124", True),
        ("2.6.0", True),
        ("2.7.0a0+79aa17489c.nv25.04", False),
        ("2.10.0", False),
    ],
)
def test_a_torch_that_cannot_abort_is_refused(monkeypatch, version, refused):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    if refused:
        with pytest.raises(Fatal, match=r"needs torch 2\.7 or later"):
            forming.select_device(torch.device("cuda", 0))
    else:
        nccl.require_support()
