"""An MCP server that answers every request after 200 ms. A program, whose argument is its port.

It is a bare loop, because nginx cannot wait, and threads or asyncio would take much of a core.
"""

import re
import select
import socket
import sys
import time
from collections import deque
from contextlib import suppress
from itertools import count

from .payloads import tool_result, varying_tool_result

DELAY_SECONDS = 0.2
HEAD = f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {len(tool_result())}\r\n\r\n"
ANSWER = (HEAD + varying_tool_result("%032d")).encode()
CONTENT_LENGTH = re.compile(rb"content-length: *(\d+)", re.I)


def is_whole(request: bytes) -> bool:
    head, blank_line, body = request.partition(b"\r\n\r\n")
    length = CONTENT_LENGTH.search(head)
    return bool(blank_line) and len(body) >= (int(length[1]) if length else 0)


class SlowUpstream:
    def __init__(self, port: int) -> None:
        self.listener = socket.create_server(("127.0.0.1", port), backlog=4096)
        self.poller = select.epoll()
        self.poller.register(self.listener, select.EPOLLIN)
        # By file descriptor: the connection, and what has arrived of its next request.
        self.connections: dict[int, tuple[socket.socket, bytes]] = {}
        # When each answer is due, the soonest first.
        self.due: deque[tuple[float, socket.socket]] = deque()
        self.numbers = count()

    def accept(self) -> None:
        connection, _ = self.listener.accept()
        self.connections[connection.fileno()] = (connection, b"")
        self.poller.register(connection, select.EPOLLIN)

    def read(self, descriptor: int) -> None:
        connection, request = self.connections.pop(descriptor)
        try:
            received = connection.recv(65536)
        except ConnectionError:
            received = b""
        if not received:
            connection.close()
            return
        request += received
        if is_whole(request):
            self.due.append((time.monotonic() + DELAY_SECONDS, connection))
            request = b""
        self.connections[descriptor] = (connection, request)

    def answer_those_due(self) -> None:
        while self.due and self.due[0][0] <= time.monotonic():
            # The caller may have left.
            with suppress(OSError):
                self.due.popleft()[1].sendall(ANSWER % next(self.numbers))

    def serve_forever(self) -> None:
        while True:
            timeout = max(0, self.due[0][0] - time.monotonic()) if self.due else None
            for descriptor, _ in self.poller.poll(timeout):
                if descriptor == self.listener.fileno():
                    self.accept()
                else:
                    self.read(descriptor)
            self.answer_those_due()


SlowUpstream(int(sys.argv[1])).serve_forever()
