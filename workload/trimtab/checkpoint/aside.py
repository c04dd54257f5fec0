"""Going back to an earlier checkpoint sets the later ones aside, where nothing prunes them."""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from trimtab.checkpoint import files

log = logging.getLogger(__name__)

FOLDER = "_set-aside"  # Hugging Face's push_to_hub leaves out what begins with an underscore


def set_aside(checkpoints: Iterable[Path]) -> None:
    """Move each into `_set-aside` beside it. One rank calls it, before any rank saves."""
    for path in checkpoints:
        (aside := path.parent / FOLDER).mkdir(exist_ok=True)
        names = (f"{path.name}.{n}" if n else path.name for n in itertools.count())
        target = aside / next(name for name in names if not os.path.lexists(aside / name))
        path.rename(target)
        files.sync_folder(path.parent)
        log.warning("Set a checkpoint aside, as %s", target)
