"""Messages between the ranks of one communicator, over Unix sockets. No call here blocks for long.

Threads do the waiting, so a peer that is late, stopped or dead only means that nothing arrives.
"""

import contextlib
import pickle
import queue
import socket
import threading
import time

_RETRY_SECONDS = 0.01


def spawn(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, name="standin-nccl", daemon=True)
    thread.start()
    return thread


class Links:
    def __init__(self, name, rank, size):
        self.changed = threading.Condition()  # guards the next three
        self.inbox = {}  # by peer and key
        self.unsent = dict.fromkeys(range(size), 0)
        self.gone = set()  # peers whose sockets have closed
        self._name, self._rank, self._closed, self._sockets = name, rank, False, []
        self._outboxes = {peer: queue.SimpleQueue() for peer in range(size) if peer != rank}
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(self._address(rank))
        listener.listen(size)
        listener.settimeout(_RETRY_SECONDS)
        self._threads = [spawn(self._write, peer) for peer in self._outboxes]
        self._acceptor = spawn(self._accept, listener)

    def send(self, peer, key, message):
        with self.changed:
            if peer == self._rank:
                self.inbox[peer, key] = message
            else:
                self.unsent[peer] += 1
                self._outboxes[peer].put((key, message))

    def close(self):
        with self.changed:
            self.changed.wait_for(lambda: not any(self.unsent.values()), 0.2)
            self._closed = True
            for link in self._sockets:
                with contextlib.suppress(OSError):
                    link.shutdown(socket.SHUT_RDWR)
        for outbox in self._outboxes.values():
            outbox.put(None)
        self._acceptor.join()  # first, since it adds threads
        for thread in self._threads:
            thread.join()
        self.inbox.clear()

    def _address(self, rank):
        return f"\0standin-{self._name}-{rank}"

    def _keep(self, link):
        with self.changed:
            self._sockets.append(link)
            return not self._closed

    def _accept(self, listener):
        with listener:
            missing = len(self._outboxes)
            while missing and not self._closed:
                with contextlib.suppress(TimeoutError):
                    self._threads.append(spawn(self._read, listener.accept()[0]))
                    missing -= 1

    def _read(self, link):
        peer = None
        ended = contextlib.suppress(OSError, EOFError, pickle.UnpicklingError)
        with link, link.makefile("rb") as file, ended:
            wanted = self._keep(link)
            while wanted:
                peer, key, message = pickle.load(file)
                with self.changed:
                    self.inbox[peer, key] = message
                    self.changed.notify_all()
        with self.changed:
            self.gone.add(peer)
            self.changed.notify_all()

    def _write(self, peer):
        with socket.socket(socket.AF_UNIX) as link:
            while not self._closed and link.connect_ex(self._address(peer)):
                time.sleep(_RETRY_SECONDS)
            wanted = self._keep(link)
            while wanted and (item := self._outboxes[peer].get()):
                with contextlib.suppress(OSError):
                    link.sendall(pickle.dumps((self._rank, *item)), socket.MSG_NOSIGNAL)
                with self.changed:
                    self.unsent[peer] -= 1
                    self.changed.notify_all()
