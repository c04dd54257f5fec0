import shutil
from pathlib import Path

import pytest

RELEASES = sorted(Path(__file__).with_name("releases").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """A release's folder, to read."""
    return request.param


@pytest.fixture
def copy(release, tmp_path):
    """Copies a part of that folder, for code that writes where it reads."""
    return lambda name: shutil.copytree(release / name, tmp_path / name)
