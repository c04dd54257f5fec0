"""Host a TCPStore on a socket that is already bound, for `forming` and the launcher's store."""

import socket
from functools import partial

from torch.distributed import TCPStore


def host_on(listener: socket.socket, host: str) -> TCPStore:
    """Start the server, which takes `listener` over. `host` is how it reaches itself."""
    port = listener.getsockname()[1]
    start = partial(
        TCPStore,
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    try:
        return start()
    except NotImplementedError:  # in older releases, such as 2.5, libuv's server takes no socket
        return start(use_libuv=False)
