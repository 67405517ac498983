"""A provider that answers every request with the same stream. A program, whose argument is its port.

nginx would send all events in one write, and a proxy would then wake once for the lot.
"""

import sys
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from .payloads import stream_events

SECONDS_BETWEEN_EVENTS = 0.005
CHUNKS = [f"{len(event):x}\r\n{event}\r\n".encode() for event in stream_events()]
CHUNKS[-1] += b"0\r\n\r\n"


class Streamer(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        # wrk leaves in the middle of streams.
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for chunk in CHUNKS:
            time.sleep(SECONDS_BETWEEN_EVENTS)
            self.wfile.write(chunk)


class Listener(ThreadingHTTPServer):
    # All of wrk's connections arrive at once.
    request_queue_size = 128


Listener(("127.0.0.1", int(sys.argv[1])), Streamer).serve_forever()
