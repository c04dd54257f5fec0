"""Messages, and the records that are kept in Kubernetes' objects and on nodes."""

import json

import pytest

from tests.golden import fields, records
from tests.golden.compare import losses
from trimtab import protocol


def stored(release, name):
    """A release's record of one format."""
    if not (file := release / "records" / f"{name}.json").exists():
        pytest.skip("the format is newer than this release")
    return json.loads(file.read_text())


def test_no_format_is_forgotten(release):
    assert {each.stem for each in (release / "records").iterdir()} <= records.FORMATS.keys()


@pytest.mark.parametrize("name", records.FORMATS)
def test_every_field_is_read_and_written_again(release, name):
    old, form = stored(release, name), records.FORMATS[name]
    value = form.read(json.dumps(old["written"]))
    assert losses(old["written"], json.loads(form.write(value))) == []
    assert losses(old["meaning"], form.meaning_of(value)) == []


@pytest.mark.parametrize("name", records.FORMATS)
def test_a_field_that_is_left_out_means_what_it_did(release, name):
    old, kind = stored(release, name), records.FORMATS[name].kind
    assert losses(old["defaults"], fields.defaults(kind)) == []


@pytest.mark.parametrize("name", records.FORMATS)
def test_every_choice_is_still_one_and_means_what_it_did(release, name):
    new = fields.choices(records.FORMATS[name].kind)
    for path, choices in stored(release, name)["choices"].items():
        for member, value in choices.items():
            assert value in new[path].values(), path
            assert new[path].get(member, value) == value, path


@pytest.mark.parametrize("name", records.MESSAGES)
def test_both_releases_accept_the_same_in_a_field(release, name):
    old, kind = stored(release, name), records.MESSAGES[name].kind
    assert losses(old["accepted"], fields.accepted(kind)) == []


@pytest.mark.parametrize("name", ["agent-config", "plan", "receipt", "assignment"])
def test_a_pod_is_sent_no_choice_that_it_would_refuse(release, name):
    new = fields.choices(records.MESSAGES[name].kind)
    for path, choices in stored(release, name)["choices"].items():
        assert set(new[path].values()) <= set(choices.values()), path


def test_messages_that_leave_out_what_was_said_are_read_and_written_alike(release):
    lines, last = (release / "conversation.jsonl").read_text().splitlines(), {}
    for line, message in zip(lines, records.conversation(), strict=True):
        kind = type(message)
        assert vars(protocol.decode(line, kind, since=last.get(kind))) == vars(message)
        assert losses(json.loads(line), json.loads(protocol.encode(message, last.get(kind)))) == []
        last[kind] = message


def test_records_are_kept_and_pods_are_run_as_they_were(release):
    old = json.loads((release / "conventions.json").read_text())
    assert losses(old, records.conventions()) == []


@pytest.mark.parametrize(
    ("new", "found"),
    [
        ({"a": [{"b": 1, "added": 2}], "added": 3}, []),
        ({"a": [{"renamed": 1}]}, [".a[0].b is gone"]),
        ({"a": [{"b": True}]}, [".a[0].b was 1, and is True"]),
        ({"a": []}, [".a was [{'b': 1}], and is []"]),
    ],
)
def test_only_an_addition_is_no_loss(new, found):
    assert losses({"a": [{"b": 1}]}, new) == found
