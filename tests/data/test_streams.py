"""A stream that is reopened at any step goes on with the samples that plain iteration gives."""

import dataclasses
import functools
import importlib.util
import itertools
import os
import pickle
import random
import signal
import time

import pytest
import torch
from torch.utils.data import DataLoader

from tests.data import streams
from trimtab.data import generators
from trimtab.data.cursor import Cursor
from trimtab.data.loader import Loader
from trimtab.data.streams import provider, reading, shuffle_buffer
from trimtab.data.streams.source import Source
from trimtab.errors import Fatal

SHARE, COUNT = 37, 2


def needs(name):
    missing = not importlib.util.find_spec(name) and os.environ.get("CI") != "true"
    return pytest.mark.skipif(missing, reason=f"{name} is not installed")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return streams.write_corpus(tmp_path_factory.mktemp("corpus"))


class Rank:
    """What a loop does with the loader, for stream 1 of 2."""

    def __init__(self, dataset, stored=None, *, gather=lambda own: [own], held=(1,), **options):
        options.setdefault("collate_fn", list)
        self.loader = Loader(Source(dataset), SHARE * COUNT, **options)
        self.cursor, local = stored or (Cursor(0, False, 0, SHARE * COUNT, replicas=COUNT), {})
        self.streams = self.loader.streams
        self.streams.follow(lambda: self.cursor)
        self.streams.load(local)
        self.streams.hold(held, gather)

    def read(self):
        [samples] = self.loader.read(self.cursor.position, [self.streams.spans[1]])
        return samples

    def train(self, steps=10**6):
        samples = []
        while steps and self.loader.has_samples(1):
            samples += self.read()
            self.loader.has_samples(2)
            self.cursor, steps = self.cursor.advanced(), steps - 1
        return samples

    def save(self):
        return self.cursor, self.streams.dump()


def plainly(stream):
    with generators.preserved():
        generators.seed(Cursor(0, False, 0, 1).order.stream_seed())
        samples = list(stream(1, COUNT))
    return samples[: len(samples) // SHARE * SHARE]


def case(stream, bounded, library=None):
    marks = [needs(library), pytest.mark.slow] if library else []
    return pytest.param(stream, bounded, marks=marks, id=stream.__name__)


@pytest.mark.parametrize(
    ("stream", "bounded"),
    [
        case(streams.packing, False),
        case(streams.drawing, False),
        case(streams.Packer, True),
        case(streams.DrawingPacker, True),
        case(streams.ForgetfulPacker, False),
        case(streams.Reshuffling, False),
        case(streams.Seldom, False),
        case(streams.hf_shuffled, True, "datasets"),
        case(streams.hf_shuffled_last, True, "datasets"),
        case(streams.hf_mixture, True, "datasets"),
        case(streams.hf_in_arrow, True, "datasets"),
        case(streams.hf_repeated, True, "datasets"),
        case(streams.hf_carrying, False, "datasets"),
        case(streams.HfWrapper, True, "datasets"),
        case(streams.torchdata_loader, True, "torchdata"),
        case(streams.torchdata_node, True, "torchdata"),
        case(streams.torchdata_node_loader, True, "torchdata"),
    ],
)
def test_no_sample_is_lost_or_repeated_by_resumes(folder, stream, bounded, monkeypatch, caplog):
    stream = functools.partial(stream, folder)
    expected, samples, stored = plainly(stream), [], None
    skipped, skip_to = [], reading._Reading.skip_to

    def counting(self, samples):
        skipped.append(samples - self.check().samples)
        return skip_to(self, samples)

    monkeypatch.setattr(reading._Reading, "skip_to", counting)
    while taken := (rank := Rank(stream, stored)).train(9):
        samples, stored = samples + taken, rank.save()
    assert samples == expected and len(samples) > 3 * reading.PROOF_SAMPLES
    if bounded:
        assert max(skipped) <= 2 * (reading.PROOF_SAMPLES + SHARE)
        assert "cannot resume" not in caplog.text


@needs("datasets")
@pytest.mark.slow
def test_a_shuffle_resumes_without_reading_or_storing_much(tmp_path):
    stream = functools.partial(streams.hf_shuffled_last, streams.write_corpus(tmp_path, 1500))
    (rank := Rank(stream)).train(150)
    stored, expected = rank.save(), rank.train(3)
    streams.reads.clear()
    assert Rank(stream, stored).train(3) == expected
    assert len(streams.reads) < 1500 and len(stored[1]["stream-1"]) < 50_000


@needs("datasets")
@pytest.mark.slow
def test_a_shuffle_that_is_unknown_is_replayed(folder, monkeypatch, caplog):
    monkeypatch.setattr(shuffle_buffer, "_exact_class", lambda: None)
    (rank := Rank(stream := functools.partial(streams.hf_shuffled, folder))).train(20)
    assert Rank(stream, rank.save()).train(3) == rank.train(3)
    assert "Replaying its 740 samples" in caplog.text


@pytest.mark.parametrize("kind", [streams.Packer, streams.ForgetfulPacker, streams.packing])
def test_a_ranks_own_iterable_resumes(folder, kind):
    (rank := Rank(kind(folder, 1, COUNT))).train(20)
    assert Rank(kind(folder, 1, COUNT), rank.save()).train() == rank.train()


def test_a_redone_step_gets_its_samples_again_although_collating_edits_them(folder):
    def collate(samples):
        return [each.pop("tokens").pop() for each in samples]

    rank = Rank(functools.partial(streams.packing, folder), collate_fn=collate)
    before, first = rank.save(), rank.read()
    assert rank.loader.has_samples(2) and rank.read() == first and rank.save() == before


def test_the_end_counts_only_for_the_step_that_meets_it():
    rank = Rank(lambda index, count: range(SHARE + 5))
    assert not rank.loader.has_samples(2) and rank.loader.has_samples(1)
    assert rank.train() == list(range(SHARE))


def test_streams_and_the_script_do_not_share_draws(folder):
    stream = functools.partial(streams.drawing, folder)
    rank, samples = Rank(stream), []
    for seed in range(3):
        random.seed(seed)
        samples += rank.train(1)
        assert random.random() == random.Random(seed).random()
    assert samples == plainly(stream)[: 3 * SHARE]


def test_streams_that_shuffle_one_list_get_distinct_parts_of_it():
    def stream(index, count):
        random.shuffle(numbers := list(range(SHARE * COUNT)))
        yield from numbers[index::count]

    rank = Rank(stream, held=(0, 1))
    first, second = rank.loader.read(0, rank.streams.spans)
    assert sorted(first + second) == list(range(SHARE * COUNT))


def test_a_peer_takes_over_from_a_position_that_is_out_of_date(folder):
    stream = functools.partial(streams.Packer, folder)
    holder, peer = Rank(stream), Rank(stream, held=(0,))
    holder.train(20)
    peer.cursor, sent = holder.cursor, []
    peer.streams.load(holder.save()[1])
    holder.streams.exchange(lambda own: sent.append(own) or [], speaks=True)
    peer.streams.exchange(lambda own: sent, speaks=False)
    holder.train(5)
    peer.cursor = holder.cursor
    streams.reads.clear()
    peer.streams.hold([1], lambda own: [own])
    assert len(streams.reads) < 20 * SHARE * 0.8 and peer.train() == holder.train()


def test_a_long_replay_meets_the_other_ranks_as_it_goes(monkeypatch):
    (rank := Rank(stream := lambda index, count: itertools.count())).train(3)
    monkeypatch.setattr(reading, "_SLICE_SECONDS", -1)
    monkeypatch.setattr(provider, "time", _Ticking())
    rounds = []
    resumed = Rank(stream, rank.save(), gather=lambda own: rounds.append(own) or [own])
    assert rounds.count(provider.REPLAYING) > SHARE and resumed.train(1) == rank.train(1)


class _Ticking:
    def __init__(self):
        self.monotonic = itertools.count(step=0.6).__next__


def test_other_data_is_refused_or_begun_anew():
    (rank := Rank(lambda index, count: itertools.count())).train(3)
    with pytest.raises(Fatal, match=r"stream 1 of 2 .* differs within its first 37 samples"):
        Rank(other := lambda index, count: itertools.count(5), rank.save())
    with pytest.raises(Fatal, match="differs within its first 111 samples"):
        Rank(lambda index, count: range(100), rank.save())
    assert Rank(other, rank.save(), accept_data_change=True).train(1)[0] == 5


def test_a_stream_without_a_seed_is_refused_or_goes_on_from_its_count():
    def stream(index, count):
        return ((number, os.urandom(8)) for number in itertools.count())

    with pytest.raises(Fatal, match="gives other samples each time it is opened"):
        Rank(stream).train(1)
    (rank := Rank(stream, accept_data_change=True)).train(3)
    with pytest.raises(Fatal, match="Give each of its shuffles and generators a seed"):
        Rank(stream, rank.save())
    assert Rank(stream, rank.save(), accept_data_change=True).train(1)[0][0] == 3 * SHARE


def test_a_state_that_fails_costs_only_a_replay(folder, caplog):
    class Unloadable(streams.Packer):
        def load_state_dict(self, state):
            raise NotImplementedError

    class Unpicklable(streams.Packer):
        def state_dict(self):
            return {"next": lambda: self.line}

    for kind in (Unloadable, Unpicklable):
        (rank := Rank(stream := functools.partial(kind, folder))).train(20)
        assert Rank(stream, rank.save()).train(2) == rank.train(2)
    assert "NotImplementedError" in caplog.text and "cannot be saved" in caplog.text


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_comes_at_the_step_that_needs_the_sample(workers):
    rank = Rank(lambda *_: (1 // (n - 40) for n in itertools.count()), num_workers=workers)
    assert len(rank.train(1)) == SHARE
    with pytest.raises(ZeroDivisionError):
        rank.train(1)
    rank.loader.close()


def test_a_worker_reads_ahead_and_gives_the_same_samples(folder, tmp_path):
    def stream(index, count):
        for number, sample in enumerate(streams.DrawingPacker(folder, index, count)):
            if number == 2 * SHARE:
                (tmp_path / str(os.getpid())).touch()
            yield sample

    rank, deadline = Rank(stream, num_workers=1), time.monotonic() + 30
    while not (pids := os.listdir(tmp_path)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert len(pids) == 1 and int(pids[0]) != os.getpid()
    samples, stored = rank.train(5), rank.save()
    os.kill(int(pids[0]), signal.SIGKILL)
    with pytest.raises(RuntimeError, match=f"worker {pids[0]} died with signal 9"):
        rank.train()
    resumed = Rank(stream, stored, num_workers=1)
    assert samples + resumed.train() == plainly(stream)
    rank.loader.close()
    resumed.loader.close()


@pytest.mark.slow
def test_a_loader_without_batches_may_read_in_parallel_inside_a_worker():
    def stream(index, count):
        return DataLoader(range(200), batch_size=None, num_workers=2)

    rank = Rank(stream, num_workers=1)
    assert rank.train() == list(range(185))
    rank.loader.close()


def test_the_number_of_streams_outlasts_a_new_batch_size():
    saved = Cursor(0, False, 0, 8, replicas=4, position=80)
    ours = dataclasses.replace(saved, global_batch_size=6, replicas=2)
    assert ours.resumed(saved, 10).replicas == 4


@pytest.mark.parametrize(
    ("dataset", "options", "error", "message"),
    [
        (DataLoader(range(9), batch_size=3), {}, TypeError, "yields batches"),
        (lambda *_: DataLoader(range(9)), {}, TypeError, "yields batches"),
        (lambda: range(9), {}, TypeError, r"must take \(index, count\)"),
        (lambda *_: None, {}, TypeError, "iterable of samples, not a NoneType"),
        (lambda *_: {"train": range(9)}, {}, TypeError, "iterable of samples, not a dict"),
        (lambda *_: range(9), {}, Fatal, "ends before it has given the first step"),
        (lambda *_: range(99), {"shuffle": True}, ValueError, "cannot reorder a stream"),
        (lambda *_: range(99), {"num_workers": 2}, ValueError, "read in order, by one process"),
        (lambda *_: torch.rand(99), {"held": (0, 1)}, Fatal, "begin with the same samples"),
    ],
)
def test_what_makes_no_sense_is_refused(dataset, options, error, message):
    with pytest.raises(error, match=message):
        Rank(dataset, **options)


@needs("torchdata")
def test_a_node_that_batches_is_refused():
    from torchdata import nodes

    batches = nodes.Prefetcher(nodes.Batcher(nodes.IterableWrapper(range(9)), 3), 2)
    with pytest.raises(TypeError, match="drop its Batcher"):
        Source(nodes.Loader(batches))


@needs("datasets")
@pytest.mark.slow
@pytest.mark.parametrize("form", [None, "torch"])
def test_hugging_faces_batches_are_refused_unless_a_map_makes_samples_of_them(folder, form):
    batches = streams.hf_in_arrow(folder, 0, 1).with_format(form).batch(3)
    for dataset in (batches, batches.filter(bool).shuffle(seed=0).with_format("torch")):
        with pytest.raises(TypeError, match=r"drop its batch\(\)"):
            Source(dataset)
    Source(batches.map(dict))


@needs("datasets")
@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_shuffle_without_a_seed_fails_at_the_first_step(folder, workers):
    rank = Rank(lambda *_: streams.hf_in_arrow(folder, 0, 1).shuffle(), num_workers=workers)
    with pytest.raises(Fatal, match="Give each of its shuffles and generators a seed"):
        rank.train(1)
    rank.loader.close()


def test_a_position_of_a_newer_format_is_refused():
    stored = Cursor(0, False, 0, 74, replicas=2), {"stream-1": pickle.dumps((2, "more"))}
    with pytest.raises(Fatal, match="upgrade Trimtab"):
        Rank(lambda *_: range(99), stored)
