"""The probe's process. It reads an Assignment from standard input, and prints its Measurement.

With --serve it is a probe pod instead: the operator calls it for each run.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
import time

from trimtab.probe import rounds, wire
from trimtab.protocol import codec
from trimtab.protocol.probe import MAX_LINE_BYTES, OPERATOR, SECRET_VARIABLE, Assignment

_TALK_SECONDS = 10.0


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="trimtab.probe", description=__doc__)
    parser.add_argument("--host", required=True, help="the address to listen on")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--serve", type=float, metavar="SECONDS", help="how long to await a call")
    options = parser.parse_args(arguments)
    if not (secret := os.environ.pop(SECRET_VARIABLE, "")):
        parser.error(f"{SECRET_VARIABLE} is not set")
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # a container's first process has none
    try:
        listener = wire.Listener(options.host, options.port, secret)
        if options.serve is None:
            assignment = codec.decode(sys.stdin.readline(), Assignment)
            sys.stdout.buffer.write(codec.encode(rounds.measure(assignment, listener, secret)))
        else:
            _serve(listener, secret, options.serve)
    except (OSError, codec.ProtocolError) as error:
        print(f"the probe cannot run: {error}", file=sys.stderr)
        return 1
    return 0


def _serve(listener: wire.Listener, secret: str, idle_seconds: float) -> None:
    while True:
        try:
            line = listener.answer(OPERATOR, time.monotonic() + idle_seconds)
        except TimeoutError:
            return
        with contextlib.closing(line), contextlib.suppress(OSError):
            # The operator reaches every probe before it assigns any, so that they start together.
            line.socket.settimeout(idle_seconds)
            with line.socket.makefile("rb") as stream:
                text = stream.readline(MAX_LINE_BYTES)
            if text:
                measurement = rounds.measure(codec.decode(text, Assignment), listener, secret)
                line.deadline = time.monotonic() + _TALK_SECONDS
                line.send(codec.encode(measurement))
