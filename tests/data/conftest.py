from contextlib import ExitStack, closing

import pytest

from trimtab.data.loader import Loader


@pytest.fixture
def make_loader():
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(closing(Loader(*args, **options)))
