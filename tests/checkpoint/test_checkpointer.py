"""A rank is a Checkpointer, so several can live in one process."""

import contextlib
import dataclasses
import json
import os
import resource
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from tests.checkpoint.samples import Box, Trainer, assert_same
from tests.ranks import launch
from trimtab.checkpoint import markers, schedule, staging, writing
from trimtab.checkpoint.checkpointer import Checkpointer
from trimtab.checkpoint.folder import CheckpointError, Folder
from trimtab.protocol import Knobs
from trimtab.state.capture import StateError
from trimtab.state.training_state import TrainingState


class Job:
    def __init__(self, root, world=3):
        self.root, self.knobs, self.trainer = root, Knobs(checkpoint_keep=2), Trainer()
        self.ranks = [self.checkpointer() for _ in range(world)]
        self.rank_0 = self.ranks[0]

    def checkpointer(self):
        return Checkpointer(str(self.root), lambda: self.knobs)

    def turn(self, **knobs):
        self.knobs = dataclasses.replace(self.knobs, **knobs)

    def begin(self, *ranks, request=0):
        for rank in ranks or range(len(self.ranks)):
            place = {"plan": 1, "nonce": 7, "rank": rank, "world": len(self.ranks)}
            self.ranks[rank].save(self.trainer.state.capture(), **place, request=request)

    def wait(self):
        for rank in self.ranks:
            rank.wait()
        return self.rank_0.saves()

    def step_and_save(self):
        self.trainer.train()
        self.begin()
        return Path(self.wait().path)

    def steps(self):
        return sorted(folder.step for folder in map(Folder.parse, self.root.iterdir()) if folder)


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path / "checkpoints")
    yield job
    job.rank_0.abandon()
    job.wait()


def flip(path):
    data, stat = bytearray(path.read_bytes()), path.stat()
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    os.utime(path, (stat.st_atime, stat.st_mtime + 1))  # whatever the clock's resolution


@contextlib.contextmanager
def full_disk(room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    schedule.log.disabled = True  # the limit also holds for pytest's own files
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        schedule.log.disabled = False


@pytest.mark.parametrize("world", [1, 3, 16])
def test_a_checkpoint_holds_the_state_as_it_was_when_save_returned(tmp_path, monkeypatch, world):
    job, go, write = Job(tmp_path, world), threading.Event(), writing.Save.write_part
    job.step_and_save()
    monkeypatch.setattr(writing.Save, "write_part", lambda *given: go.wait(60) and write(*given))
    job.trainer.train(2)
    job.begin()
    job.trainer.train()
    assert job.rank_0.busy
    go.set()
    assert job.wait().step == 3
    resumed, reader = Trainer(seed=1), job.checkpointer()
    reader.load(reader.newest(), resumed.state)
    assert_same(resumed.everything(), Trainer(steps=3).everything())
    assert_same(resumed.train().everything(), job.trainer.everything())


def test_one_large_tensor_is_shared_out_evenly_and_buffers_are_rank_zeros():
    model = torch.nn.Sequential(torch.nn.Embedding(3000, 8), torch.nn.BatchNorm1d(8))
    capture = TrainingState(model, torch.optim.SGD(model.parameters()), {}).capture()
    shares = [dict(staging.share(capture, rank, 3)[0]) for rank in range(3)]
    sizes = [sum(piece.tensor.nbytes for piece in share.values()) for share in shares]
    assert max(sizes) < 1.01 * min(sizes)
    assert ["model.1.running_mean" in share for share in shares] == [True, False, False]


PLAIN_PYTORCH = """
import sys
sys.modules["trimtab"] = None
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

folder, out = sys.argv[1:]
def make():
    model = torch.nn.Sequential(torch.nn.Embedding(7, 4), torch.nn.Linear(4, 7))
    model[1].weight = model[0].weight
    return model

alone = make()
dcp.load({"model": alone.state_dict()}, checkpoint_id=folder)
model = make()
optimizer = torch.optim.AdamW(model.parameters())
weights, moments = get_state_dict(model, optimizer)
state = {"model": weights, "optimizer": moments, "step": 0}
dcp.load(state, checkpoint_id=folder)
set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state["optimizer"])
dcp_to_torch_save(folder, out)
whole = torch.load(out)
torch.save([alone.state_dict(), model.state_dict(), optimizer.state_dict(), state, whole], out)
"""


def test_plain_pytorch_loads_it(job, tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(7, 4), torch.nn.Linear(4, 7))
    model[1].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.3, betas=(0.5, 0.6))
    model(torch.arange(7)).square().sum().backward()
    optimizer.step()
    box = Box(none=torch.empty(0, 2), coarse=torch.randn(3).bfloat16(), nested=[{"a": 1}])
    job.trainer.state = TrainingState(model, optimizer, {"box": box})
    job.trainer.state.step = 9
    job.begin()
    command = [sys.executable, "-c", PLAIN_PYTORCH, job.wait().path, tmp_path / "out.pt"]
    subprocess.run(command, check=True)
    alone, weights, moments, state, whole = torch.load(tmp_path / "out.pt")
    for loaded in (alone, weights, whole["model"]):
        assert_same(dict(loaded), dict(model.state_dict()))
    assert_same(moments, optimizer.state_dict())
    assert_same(whole["extras"]["box"], box.content)
    assert state["step"] == whole["step"] == 9


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("__1_0.distcp", flip),
        ("__2_0.distcp", Path.unlink),
        ("__0_0.distcp", lambda path: os.truncate(path, 100)),
        (".metadata", flip),
        ("skeleton.pt", flip),
        ("manifest.json", Path.unlink),
        ("manifest.json", lambda path: os.truncate(path, 20)),
        ("manifest.json", lambda path: path.write_text('{"format": 1, "files": {}}')),
    ],
)
def test_a_damaged_checkpoint_is_passed_over(job, caplog, name, damage):
    good, bad = job.step_and_save(), job.step_and_save()
    damage(bad / name)
    assert job.rank_0.newest() == str(good)
    assert bad.name in job.rank_0.saves().skipped
    assert bad.name in caplog.text


def test_only_a_job_that_never_finished_a_save_starts_afresh(job):
    assert job.rank_0.newest() is None
    folder = job.step_and_save()
    flip(folder / "__0_0.distcp")
    with pytest.raises(CheckpointError, match=r"every checkpoint .* is damaged"):
        job.rank_0.newest()
    (folder / "manifest.json").unlink()
    assert job.rank_0.newest() is None


def test_a_newer_format_is_neither_read_nor_deleted(job):
    job.step_and_save()
    manifest = job.step_and_save() / "manifest.json"
    manifest.write_text(json.dumps({"format": 3}))
    with pytest.raises(CheckpointError, match="upgrade Trimtab"):
        job.rank_0.newest()
    for _ in range(3):
        job.step_and_save()
    assert job.steps() == [2, 4, 5]


def test_another_model_is_refused(job):
    with pytest.raises(StateError, match="does not match"):
        job.rank_0.load(str(job.step_and_save()), Trainer(width=4).state)


def test_retention_counts_only_good_checkpoints(job):
    job.step_and_save()
    flip(job.step_and_save() / "__1_0.distcp")
    job.step_and_save()
    assert job.steps() == [1, 2, 3]
    job.step_and_save()
    assert job.steps() == [3, 4]


def test_saving_a_step_again_makes_another_folder_and_displaces_nothing(job):
    job.step_and_save()
    first = job.step_and_save()
    job.begin()
    assert job.wait().path == f"{first}-1" == job.rank_0.newest()
    assert job.steps() == [1, 2, 2]


def test_a_finished_folder_is_never_written_again(job):
    folder, twin = job.step_and_save(), Job(job.root)
    twin.step_and_save()
    assert "exists already" in twin.rank_0.saves().problem
    assert job.rank_0.newest() == str(folder)


def save_and_exit(root):
    write = writing.Save.write_part

    def write_late(*given):
        threading.main_thread().join()
        write(*given)

    writing.Save.write_part = write_late
    Job(root).begin()


@pytest.mark.slow
def test_a_process_outlives_its_write(job):
    assert launch(1, save_and_exit, job.root) == [0]
    assert job.rank_0.newest()


def test_retention_removes_only_what_trimtab_made_and_gave_up(job):
    first = job.step_and_save()
    abandoned, upcoming = Folder(50, 0, 0, 1, job.root), Folder(60, 1, 0, 7, job.root)
    foreign = [first / "model.pt", job.root / f"{first.name}-best/__0_0.distcp", job.root / "log"]
    for path in [*foreign, abandoned.data_file(0), upcoming.data_file(1)]:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    job.step_and_save()
    job.step_and_save()
    assert all(path.exists() for path in foreign)
    assert os.listdir(first) == ["model.pt"]
    assert (abandoned.path.exists(), upcoming.path.exists()) == (False, True)


@pytest.mark.parametrize(("victim", "room"), [(0, 1000), (1, 1000), (1, 0)])
def test_a_full_disk_fails_one_save_and_nothing_else(job, victim, room):
    job.turn(checkpoint_keep=1, checkpoint_request=4)
    good = job.step_and_save()
    job.trainer.train()
    for rank in (2, 1, 0):
        with full_disk(room) if rank == victim else contextlib.nullcontext():
            job.begin(rank, request=4)
            job.ranks[rank].wait()
    saves = job.rank_0.saves()
    assert ("File too large" if room else "rank 1: could not write") in saves.problem
    assert (saves.step, saves.request) == (1, 0)
    assert list(job.root.iterdir()) == [good]
    job.begin(request=4)
    saves = job.wait()
    assert (saves.step, saves.request, saves.problem) == (2, 4, "")


def test_a_root_that_cannot_be_made_stops_no_training(job, monkeypatch):
    monkeypatch.setattr(schedule, "_BACKOFF_SECONDS", (3600, 3600))
    job.root.touch()
    job.turn(checkpoint_request=4)
    assert not job.rank_0.markers.mark(1)
    job.begin(request=4)
    assert job.wait().problem
    assert job.rank_0.requested() == 0


def test_a_failed_request_is_made_again(job, monkeypatch):
    monkeypatch.setattr(schedule, "_BACKOFF_SECONDS", (0, 0))
    job.root.touch()
    job.turn(checkpoint_request=4)
    job.begin(request=4)
    job.wait()
    assert job.rank_0.requested() == 4


@pytest.mark.parametrize("limit", ["GRACE_SECONDS", "PART_TIMEOUT_SECONDS"])
def test_a_dead_ranks_part_is_given_up(job, monkeypatch, limit):
    monkeypatch.setattr(writing, "PART_TIMEOUT_SECONDS", 1e6)
    monkeypatch.setattr(writing, limit, 0)
    job.begin(1)
    job.wait()
    job.begin(0)
    if limit == "GRACE_SECONDS":
        job.rank_0.abandon()
    assert "rank 2 did not write its part" in job.wait().problem
    assert job.steps() == []


def test_an_abandoned_save_still_takes_parts_that_come_in_time(job, monkeypatch):
    monkeypatch.setattr(writing, "GRACE_SECONDS", 60)
    job.begin(0)
    job.rank_0.abandon()
    job.begin(1, 2)
    assert job.wait().step == 0


def test_ranks_that_disagree_make_no_checkpoint(job):
    job.begin(0, 1)
    job.trainer = Trainer(width=4)
    job.begin(2)
    assert "different tensors" in job.wait().problem
    assert job.steps() == []


@pytest.mark.parametrize("drifts", [False, True])
def test_a_checkpoint_never_mixes_copies_that_differ(tmp_path, drifts):
    """Large buffers, and an average's copies of them, may differ: they are rank 0's."""
    job, states = Job(tmp_path, world=2), []
    for rank in range(2):
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 2)
        model.register_buffer("counts", torch.full((300_000,), float(rank)))
        average = Box(counts=model.counts.clone(), weight=torch.randn(600, 500))
        average.content["weight"][-1, -1] += rank * (1.0 if drifts else 1e-6)
        states.append(TrainingState(model, torch.optim.SGD(model.parameters()), {"ema": average}))
        job.ranks[rank].save(states[rank].capture(), plan=1, nonce=7, rank=rank, world=2)
    saves = job.wait()
    if drifts:
        assert "ranks 0 and 1 differ in extras.ema.weight" in saves.problem
        assert job.steps() == []
    else:
        job.rank_0.load(saves.path, states[1])
        assert not (model.counts.any() or average.content["counts"].any())


def test_a_request_is_answered_once(job):
    assert job.rank_0.requested() == 0
    job.turn(checkpoint_request=4)
    assert job.rank_0.requested() == 4
    job.begin(0, request=4)
    assert job.rank_0.requested() == 0
    job.begin(1, 2, request=4)
    job.step_and_save()
    assert (job.rank_0.requested(), job.rank_0.saves().request) == (0, 4)
    job.turn(checkpoint_request=5)
    assert job.rank_0.requested() == 5


def test_a_save_is_due_after_the_interval_but_not_during_a_write(job):
    job.turn(checkpoint_interval=3600)
    assert not job.rank_0.due()
    job.turn(checkpoint_interval=1e-9)
    assert job.rank_0.due()
    job.begin(0)
    assert not job.rank_0.due()
    job.begin(1, 2)


def test_storage_is_shared_if_the_mark_shows(job, tmp_path, monkeypatch):
    monkeypatch.setattr(markers, "VISIBLE_SECONDS", 0)
    assert job.rank_0.markers.mark(5)
    assert job.ranks[1].markers.sees(5)
    assert not job.ranks[1].markers.sees(6)
    assert not markers.Markers(tmp_path / "elsewhere").sees(5)
    job.rank_0.markers.unmark(5)
    assert os.listdir(job.root) == []


class Positions:
    def __init__(self, **held):
        self.held = held

    def dump(self):
        return self.held

    def load(self, stored):
        self.held = dict(stored)


def test_what_only_some_ranks_have_is_saved_for_all_and_checksummed(job):
    job.trainer.train().state.local.append(positions := Positions())
    for rank, held in enumerate([{"a": b"first"}, {}, {"a": b"again", "b": b"", "c": b"last"}]):
        positions.held = held
        job.begin(rank)
    folder, state = Path(job.wait().path), Trainer().state
    state.local.append(loaded := Positions())
    job.checkpointer().load(job.checkpointer().newest(), state)
    assert loaded.held == {"a": b"first", "b": b"", "c": b"last"}
    data = folder / "__2_0.distcp"
    data.write_bytes(data.read_bytes().replace(b"last", b"lost"))
    with pytest.raises(CheckpointError, match="does not match its checksum"):
        job.checkpointer().newest()
