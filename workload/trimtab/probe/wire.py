"""Connections between holders of the secret. Nobody else is sent anything but a nonce."""

from __future__ import annotations

import contextlib
import hmac
import os
import socket
import threading
import time

from trimtab.protocol.probe import CHANNEL, NONCE_BYTES, PROOF_BYTES, proof

_GREETING_SECONDS = 5.0
_MAX_GREETINGS = 64
_RETRY_SECONDS = 0.1


class Line:
    """A socket on which everything must be done by a deadline."""

    def __init__(self, connection: socket.socket, deadline: float) -> None:
        self.socket = connection
        self.deadline = deadline
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, data: bytes, flags: int = 0) -> None:
        self.socket.settimeout(_remaining(self.deadline))
        self.socket.sendall(data, flags)

    def receive_into(self, buffer: bytearray) -> int:
        self.socket.settimeout(_remaining(self.deadline))
        if count := self.socket.recv_into(buffer):
            return count
        raise ConnectionError("the connection was closed")

    def receive(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            buffer = bytearray(count - len(data))
            data += buffer[: self.receive_into(buffer)]
        return data

    def close(self) -> None:
        self.socket.close()


def call(host: str, port: int, secret: str, channel: bytes, deadline: float) -> Line:
    """Keep trying until the deadline, since the other side may not be listening yet."""
    while True:
        try:
            return _call_once(host, port, secret, channel, deadline)
        except OSError:
            if time.monotonic() + _RETRY_SECONDS >= deadline:
                raise
            time.sleep(_RETRY_SECONDS)


def _call_once(host: str, port: int, secret: str, channel: bytes, deadline: float) -> Line:
    line = Line(socket.create_connection((host, port), _remaining(deadline)), deadline)
    try:
        greeting = os.urandom(NONCE_BYTES) + channel
        transcript = line.receive(NONCE_BYTES) + greeting
        line.send(greeting + proof(secret, b"caller", transcript))
        _check(line, proof(secret, b"listener", transcript))
    except OSError:
        line.close()
        raise
    return line


class Listener:
    def __init__(self, host: str, port: int, secret: str) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = socket.create_server((host, port), family=family)
        self._secret = secret
        self._callers: dict[bytes, Line] = {}
        self._arrival = threading.Condition()
        self._room = threading.Semaphore(_MAX_GREETINGS)
        threading.Thread(target=self._accept, daemon=True).start()

    def answer(self, channel: bytes, deadline: float) -> Line:
        with self._arrival:
            if self._arrival.wait_for(lambda: channel in self._callers, _remaining(deadline)):
                return self._callers.pop(channel)
        raise TimeoutError("it did not call")

    def _accept(self) -> None:
        while self._room.acquire():
            try:
                connection, _ = self._socket.accept()
            except OSError:
                self._room.release()
                time.sleep(_RETRY_SECONDS)
            else:
                threading.Thread(target=self._greet, args=(connection,), daemon=True).start()

    def _greet(self, connection: socket.socket) -> None:
        try:
            line = Line(connection, time.monotonic() + _GREETING_SECONDS)
            line.send(nonce := os.urandom(NONCE_BYTES))
            transcript = nonce + line.receive(NONCE_BYTES + CHANNEL.size)
            _check(line, proof(self._secret, b"caller", transcript))
            line.send(proof(self._secret, b"listener", transcript))
            with self._arrival:
                self._callers[transcript[-CHANNEL.size :]] = line
                self._arrival.notify_all()
        except OSError:
            with contextlib.suppress(OSError):
                connection.close()
        finally:
            self._room.release()


def _check(line: Line, expected: bytes) -> None:
    if not hmac.compare_digest(line.receive(PROOF_BYTES), expected):
        raise ConnectionError("it does not hold the secret")


def _remaining(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError("timed out")
    return seconds
