"""Real ranks turn every knob, and end with the weights of one plain process."""

import dataclasses
import importlib
import math
import os
import socket
import threading
import time

import pytest
import torch
from torch import nn

from tests.ranks import launch, rank
from tests.runtime.loops import BATCH, MANAGED, Loop, build, oracle
from trimtab.agent.snapshots.service import SnapshotService
from trimtab.checkpoint.folder import Folder
from trimtab.parallel.data import gradients
from trimtab.pod import ipc
from trimtab.protocol import CONFIG_VARIABLE, AgentConfig, Knobs, Plan, encode
from trimtab.protocol.tuning import Settings
from trimtab.runtime.settings import SettingsProposal
from trimtab.worker.watchdog import WatchdogPhase

pytestmark = pytest.mark.slow

TURNS = [
    Settings(1, loader_workers=2, prefetch=1),
    Settings(2, loader_workers=1, prefetch=3, micro_batch_size=1, bucket_mib=1),
    Settings(3, micro_batch_size=100, activation_checkpointing=True, bucket_mib=5),
    Settings(4, loader_workers=0, micro_batch_size=2, activation_checkpointing=True),
    Settings(5, activation_checkpointing=False, bucket_mib=2),
    Settings(6),
]
OWN = Settings(0, 0, 2, 3, False, 25)


def expected(asked, how, share):
    own = OWN if how not in MANAGED else Settings(0, 0, 2, 3)
    knobs = {k: v for k, v in vars(asked).items() if None not in (v, getattr(own, k))}
    settings = dataclasses.replace(own, **knobs)
    return dataclasses.replace(settings, micro_batch_size=min(settings.micro_batch_size, share))


def turn_every_knob(hows, replicas):
    for name in ("elastic", "managed"):
        importlib.import_module(f"trimtab.loops.{name}.run").supervised = lambda: True
    gradients._MIB, gradients._BUCKET_BYTES, gradients._FIRST_BUCKET_BYTES = 100, 2500, 100
    for how in hows:
        turn(Loop(how, micro_batch_size=3), math.ceil(BATCH / replicas))


def turn(loop, share):
    asked, calls, buckets, phases = [Settings(), *TURNS, TURNS[-1]], [], set(), []
    block = next(each for each in loop.model.modules() if hasattr(each, "up"))
    block.up.register_forward_hook(lambda *_: calls.append(None))

    def before(number):
        phases.append(loop.session.watchdog._current.phase)
        loop.ask(asked[(number + 1) // 2])
        calls.clear()

    for number, sizes in loop.steps(14, before=before):
        wanted, profile = expected(asked[number // 2], loop.how, share), loop.session.profile()
        assert (profile.settings, profile.spans, profile.share) == (wanted, 0, share)
        assert max(sizes) <= wanted.micro_batch_size
        assert len(sizes) <= math.ceil(share / wanted.micro_batch_size)
        assert len(calls) == len(sizes) * (2 if wanted.activation_checkpointing else 1)
        if loop.how not in MANAGED:
            buckets.add(len(loop.run._manager.replica.gradients._buckets))
    assert len(buckets) > 2 or loop.how in MANAGED
    assert (
        phases
        == [WatchdogPhase.START, WatchdogPhase.STEP]
        + [WatchdogPhase.RESHAPED, WatchdogPhase.STEP] * 6
    )
    loop.assert_weights(oracle(14))


@pytest.mark.parametrize(
    ("hows", "world", "replicas"),
    [(["elastic"], 3, 3), (["sharded"], 4, 2), (["ddp", "static", "fsdp"], 3, 3)],
)
def test_the_weights_are_those_of_the_untuned_run(hows, world, replicas):
    managed = hows[0] in MANAGED
    assert launch(world, turn_every_knob, hows, replicas, process_group=managed) == [0] * world


def run_out_on_one_rank(how):
    """In the middle of a pass, where its replica's other worker waits for it."""
    loop, refused = Loop(how, micro_batch_size=2), []

    def fit_four(_, inputs):
        on = loop.run._manager.tunables.applied.settings.activation_checkpointing
        if rank() == 1 and len(inputs[0]) > 4 and not on:
            refused.append(len(inputs[0]))
            raise torch.OutOfMemoryError

    loop.model[2].down.register_forward_pre_hook(fit_four)
    asked = [Settings(1, micro_batch_size=7), Settings(2, micro_batch_size=BATCH)]
    asked += [Settings(3, micro_batch_size=7, activation_checkpointing=True)] * 2
    steps = loop.steps(7, before=lambda number: loop.ask(asked[number // 2]))
    seen = [(max(sizes), loop.session.profile()) for _, sizes in steps][::2]
    if rank() == 1:
        [size] = refused
        assert [profile.too_large for _, profile in seen] == [None, size, size, None]
        assert seen[2][1].settings.micro_batch_size <= 4 and seen[2][1].largest_micro_batch < size
        assert [largest > 4 for largest, _ in seen] == [False, False, False, True]
    loop.assert_weights(oracle(7))


@pytest.mark.parametrize(("how", "world"), [("elastic", 2), ("sharded", 4)])
def test_a_lack_of_memory_on_one_rank_is_cured_and_remembered(how, world):
    """Unsupervised ranks have no time limit that could come to their rescue."""
    assert launch(world, run_out_on_one_rank, how, process_group=False) == [0] * world


def grow(folder):
    loop, saved = Loop("ddp", micro_batch_size=2, checkpoint_path=folder), []
    asked = [1, 2, 4, 2, 4, 7, 7]

    def before(number):
        loop.ask(Settings(number + 1, micro_batch_size=asked[number]))
        steps = (Folder.parse(path.parent).step for path in folder.glob("*/manifest.json"))
        saved.append(max(steps, default=None))

    loop.train(7, before=before)
    assert saved == [None, None, None, 3, 3, 3, 6]

    model = build()
    model.append(nn.BatchNorm1d(4).double().train(rank() == 1))
    loop = Loop("ddp", model, micro_batch_size=4)
    loop.ask(Settings(1, micro_batch_size=2))
    assert [len(sizes) for sizes in loop.train(2)] == [2, 2]
    assert loop.session.profile().settings == Settings(1, 0, 2, None)


def test_a_managed_job_saves_before_it_grows_and_one_ranks_batch_norm_pins_the_size(tmp_path):
    assert launch(2, grow, tmp_path) == [0, 0]


def age(folder):
    importlib.import_module("trimtab.loops.managed.run")._MAX_UNSAVED_SECONDS = 0.0
    for path, grows in ((None, False), (folder, True)):
        loop = Loop("ddp", micro_batch_size=2, checkpoint_path=path)
        loop.run._tunables._memory.largest = lambda ran: 4 * ran
        loop.train(2, before=lambda number, loop=loop: loop.ask(Settings(number + 1)))
        assert (loop.session.profile().largest_micro_batch > 2) is grows


def test_a_managed_job_with_much_to_lose_offers_no_larger_micro_batch(tmp_path):
    assert launch(1, age, tmp_path) == [0]


def start_under_a_slow_agent(folder):
    settings, server = Settings(7, 0, 4, 5), socket.socket(socket.AF_UNIX)
    server.bind(str(folder / "agent"))
    server.listen()
    os.environ[ipc.SOCKET_VARIABLE] = str(folder / "agent")
    os.environ[ipc.PLAN_VARIABLE] = "1"
    os.environ[CONFIG_VARIABLE] = encode(AgentConfig("job", "127.0.0.1", 0, "")).decode()

    def answer():
        with server.accept()[0] as line:
            time.sleep(0.5)
            line.sendall(encode(Plan(1, knobs=Knobs(settings=settings))))
            while line.recv(1 << 16):
                pass

    SnapshotService("pod", "127.0.0.1").start()
    threading.Thread(target=answer, daemon=True).start()
    loop = Loop("ddp")
    assert loop.train(1) == [[5, 4, 4]] and loop.session.profile().settings == settings


def test_a_managed_workers_first_step_has_the_jobs_settings(tmp_path_factory):
    assert launch(1, start_under_a_slow_agent, tmp_path_factory.mktemp("a")) == [0]


def test_a_frozen_batch_norm_allows_the_knob_until_it_trains():
    model = build().append(nn.BatchNorm1d(4).double().eval())
    loop = Loop("elastic", model)
    loop.ask(Settings(1, micro_batch_size=7))
    sizes = loop.train(4, before=lambda number: model.train(number >= 2))
    assert (sizes[1], sizes[3]) == ([7, 6], [BATCH])
    assert loop.session.profile().settings.micro_batch_size is None


def test_settings_survive_a_sum_and_impossible_values_do_not():
    for settings in TURNS:
        terms = zip(
            SettingsProposal.encode(Knobs(settings=settings)), SettingsProposal(), strict=True
        )
        assert SettingsProposal(*(float(sum(each)) for each in terms)).decode() == settings
    impossible = Knobs(settings=Settings(1, -1, 0, 0, None, -5))
    assert SettingsProposal.encode(impossible).decode() == Settings(1)
