"""Collectives that can be interrupted, behind one interface for gloo and NCCL.

The Elastic loop uses these instead of torch's default process group, because its workers must
survive the loss of a peer and form a new group.

- `communicator`: the interface.
- `gloo`, `nccl`: the two backends.
- `forming`: make a communicator and connect its ranks through a store.
- `store`: host a TCPStore on a reserved port.
- `collectives`: all-gather and all-to-all for integers, bytes and lists of tensors.
- `sockets`: find and shut down the TCP connections that torch opened.

Forming, aborting and closing a group are logged at INFO, and failures and timeouts at WARNING. A
collective that succeeds logs nothing.
"""
