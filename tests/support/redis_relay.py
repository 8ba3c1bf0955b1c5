"""A proxy on threads of its own, which makes a server on loopback seem far away."""

import queue
import socket
import threading
import time
from contextlib import suppress


def chunks(source):
    return iter(lambda: source.recv(1 << 16), b"")


class Relay:
    """Delays every byte by half of `round_trip`, each way.

    Reading never waits for writing, so throughput is not limited, and nothing is reordered.
    """

    def __init__(self, server, round_trip=0):
        self.server, self.delay = server, round_trip / 2
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        self._links, self._threads, self._closing = set(), [], False

    def __enter__(self):
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()
        return self

    def __exit__(self, *_):
        self._closing = True
        socket.create_connection(("127.0.0.1", self.port)).close()  # ends the wait in accept
        self._acceptor.join()
        self._listener.close()
        self.drop()
        for thread in self._threads:
            thread.join()

    def drop(self):
        """Cut every connection, and lose what is on its way."""
        for link in self._links.copy():
            cut(link)

    def requests(self, client):
        """The bytes that the server is to get. A subclass may rewrite them."""
        return chunks(client)

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            if self._closing:
                return client.close()
            try:
                server = socket.create_connection(("127.0.0.1", self.server.port))
            except OSError:
                client.close()
                continue
            self._links.add((client, server))
            thread = threading.Thread(target=self._serve, args=(client, server), daemon=True)
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            thread.start()

    def _serve(self, client, server):
        link, threads = (client, server), []
        for source, sink in ((self.requests(client), server), (chunks(server), client)):
            with suppress(OSError):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            line = queue.SimpleQueue()
            threads += [
                threading.Thread(target=self._read, args=(source, line), daemon=True),
                threading.Thread(target=self._write, args=(line, sink, link), daemon=True),
            ]
        with client, server:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            self._links.remove(link)

    def _read(self, source, line):
        with suppress(OSError):
            for data in source:
                line.put((time.monotonic() + self.delay, data))
        line.put((time.monotonic() + self.delay, b""))  # the end takes as long to arrive

    def _write(self, line, sink, link):
        with suppress(OSError):
            while True:
                due, data = line.get()
                if (left := due - time.monotonic()) > 0:
                    time.sleep(left)
                if not data:
                    break
                sink.sendall(data)
        cut(link)


def cut(link):
    for end in link:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
