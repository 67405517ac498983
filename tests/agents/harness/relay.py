"""Carries connections from a listening socket to the same port outside the sandbox, and keeps their bytes."""

import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import h11

from .background import in_background


@dataclass
class Connection:
    sent: bytearray = field(default_factory=bytearray)
    received: bytearray = field(default_factory=bytearray)


@dataclass(frozen=True)
class Exchange:
    """The bodies of a request and its answer, as the client sent and got them."""

    request: bytes
    answer: bytes


class Relay:
    def __init__(self) -> None:
        # Sees each piece that a client sends, before it is passed on.
        self.before_passing: Callable[[bytes], None] = lambda piece: None
        self._connections: list[Connection] = []

    def serve(self, listener: socket.socket) -> None:
        """Goes on in the background until the listener is shut down."""

        def accept() -> None:
            port = listener.getsockname()[1]
            with listener, suppress(OSError):
                while True:
                    in_background(self._carry, listener.accept()[0], port)

        in_background(accept)

    def _carry(self, client: socket.socket, port: int) -> None:
        def note_sent(piece: bytes) -> None:
            connection.sent += piece
            self.before_passing(piece)

        connection = Connection()
        self._connections.append(connection)
        with client, socket.create_connection(("127.0.0.1", port)) as server:
            answers = in_background(copy, server, client, connection.received.extend)
            copy(client, server, note_sent)
            answers.result()

    def exchanges(self) -> list[Exchange]:
        return [exchange for connection in self._connections for exchange in exchanges_of(connection)]


def copy(source: socket.socket, target: socket.socket, note: Callable[[bytes], None]) -> None:
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while piece := source.recv(65536):
            note(piece)
            target.sendall(piece)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def exchanges_of(connection: Connection) -> Iterator[Exchange]:
    """The last answer is as much of it as had arrived."""
    # Each of the two parsers reads one direction, and has to be told what was said in the other.
    server, client = h11.Connection(h11.SERVER), h11.Connection(h11.CLIENT)
    for parser, data in (server, connection.sent), (client, connection.received):
        if data:
            parser.receive_data(bytes(data))
    while True:
        yield Exchange(request=read_body(server, tell=client), answer=read_body(client, tell=server))
        if (client.our_state, client.their_state) != (h11.DONE, h11.DONE) or not server.trailing_data[0]:
            return
        server.start_next_cycle()
        client.start_next_cycle()


def read_body(parser: h11.Connection, tell: h11.Connection) -> bytes:
    body = b""
    while isinstance(event := parser.next_event(), h11.Event):
        tell.send(event)
        if isinstance(event, h11.Data):
            body += event.data
        elif isinstance(event, h11.EndOfMessage):
            break
    return body
