"""A small HTTP server on loopback, so that the examples need no network."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, respond, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.respond = respond
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        self.busy = self.most_at_once = 0

    def handle_error(self, request, client_address):
        """A client that was cancelled has hung up."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.do_GET(self.rfile.read(int(self.headers["Content-Length"])))

    do_PUT = do_POST

    def do_GET(self, *body):
        server = self.server
        with server.lock:
            server.busy += 1
            server.most_at_once = max(server.most_at_once, server.busy)
        try:
            status, text, headers = server.respond(self.path, *body)
        finally:
            with server.lock:
                server.busy -= 1
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(text.encode())}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, format, *args):
        pass


@contextmanager
def serve(respond=lambda path: (200, f"page {path}", {})):
    """Run a server whose answers come from `respond(path) -> (status, text, headers)`.

    For a POST or PUT, it is also given the body.
    """
    with Server(respond) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.02])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
