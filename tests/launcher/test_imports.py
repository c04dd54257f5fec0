"""The record of a worker's imports."""

import contextlib
import os

from trimtab.launcher.imports import SharedFile


def test_records_need_no_memfd_create_in_python(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with contextlib.closing(record := SharedFile()):
        record.append("torch")
        assert record.read() == ["torch"]
        assert not os.get_inheritable(int(os.path.basename(record.path)))
