"""The folders that a release's commands wrote."""

import json
from functools import partial

import pytest

from tests.cli.invocation import invoke
from tests.golden.compare import losses
from trimtab import TokenDataset


@pytest.fixture
def trimtab(monkeypatch, capsys):
    return partial(invoke, monkeypatch, capsys)


def read(file):
    return json.loads(file.read_text())


def test_a_runs_folder_is_read_whole(release, copy, trimtab):
    folder = copy("run")
    shown = json.loads(trimtab("status", folder, "-o", "json").text)
    status = {k: v for k, v in read(folder / "status.json").items() if k != "apiVersion"}
    assert losses({"spec": read(folder / "run.json")["spec"], "status": status}, shown) == []
    assert shown["metadata"]["name"] == "golden"
    assert "step 5" in trimtab("logs", folder).text


def test_a_runs_folder_is_explained_and_reported(copy, trimtab, tmp_path):
    folder = copy("run")
    assert "golden" in trimtab("explain", folder).text
    assert trimtab("report", folder, "--out", tmp_path / "report.html").code == 0
    assert "<svg" in (tmp_path / "report.html").read_text()


def test_token_shards_give_the_same_samples(release):
    dataset, old = TokenDataset(release / "tokens/shards", 3), read(release / "tokens/samples.json")
    assert [dataset[n]["input_ids"].tolist() for n in range(len(dataset))] == old["samples"]
    assert dataset.vocabulary_size == old["vocabulary_size"]


def test_token_shards_are_written_as_other_tools_expect(copy, trimtab, monkeypatch):
    monkeypatch.chdir(folder := copy("tokens"))
    assert trimtab(*read(folder / "samples.json")["command"], "--out", "again").code == 0
    assert losses(read(folder / "shards/index.json"), read(folder / "again/index.json")) == []
    for shard in (folder / "shards").glob("*.tokens"):
        assert (folder / "again" / shard.name).read_bytes() == shard.read_bytes()
