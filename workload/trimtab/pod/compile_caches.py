"""Give torch's compiler and Triton cache folders that last as long as the pod.

`environment.for_launcher` calls this. A default that does the job already is left alone, since it
may be a volume, or hold a cache that came with the image.
"""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping

from trimtab.pod import ipc


def defaults(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that move the caches which these `variables` would lose."""
    if not (agent := variables.get(ipc.SOCKET_VARIABLE)):
        return {}
    names = "TMPDIR", "TEMP", "TMP"
    temporary = next(filter(None, map(variables.get, names)), "/tmp")
    # A wrapper that sets its own, as by `mktemp -d`, may set another at each restart.
    fleeting = variables.get(ipc.TEMPORARY_VARIABLE, temporary) != temporary
    in_use = glob.glob(f"{glob.escape(temporary)}/torchinductor_*")
    moved = {ipc.TEMPORARY_VARIABLE: temporary}
    if (fleeting and not in_use) or not _is_writable(temporary):
        moved["TORCHINDUCTOR_CACHE_DIR"] = f"{agent}-inductor"
    home = variables.get("TRITON_HOME") or variables.get("HOME") or os.path.expanduser("~")
    if not _is_writable(os.path.join(home, ".triton", "cache")):
        moved["TRITON_CACHE_DIR"] = f"{agent}-triton"
    return moved


def _is_writable(folder: str) -> bool:
    """Whether the folder can be written to, or be made."""
    folder = os.path.abspath(folder)
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)
