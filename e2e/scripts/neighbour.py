"""Ask another job's agents for a part of their snapshots, with this job's key and with none."""

import json
import socket
import time
from pathlib import Path

from trimtab.pod.snapshot_link import Holder, Link
from trimtab.protocol.capabilities import Capabilities
from trimtab.worker.session import Session


def with_key(holder, part, key):
    try:
        link = Link.to_holder(holder, key)
        link.ask("read", part=part, start=0, size=64)
    except OSError as error:
        return str(error)
    return "read"


def without_key(holder, part):
    """Return how many bytes come back."""
    link = Link(socket.create_connection((holder.host, holder.port), 30))
    link.send("read", {"part": part, "start": 0, "size": 64})
    received = b""
    try:
        while more := link.socket.recv(4096):
            received += more
    except ConnectionResetError:
        pass
    return len(received)


session = Session(Capabilities())
session.wait_for_first_plan()
while not (asked := Path("targets.json")).exists():
    time.sleep(0.1)
targets = [(Holder(*holder), part) for holder, part in json.loads(asked.read_text())]
answers = [[with_key(*each, session.plan.key), without_key(*each)] for each in targets]
Path("answers.json").write_text(json.dumps({"key": session.plan.key, "answers": answers}))
