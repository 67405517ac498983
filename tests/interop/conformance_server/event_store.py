"""The record of sent events that lets a handshake-era client resume a stream with Last-Event-ID."""

from mcp.server.streamable_http import EventCallback, EventMessage, EventStore
from mcp_types import JSONRPCMessage


class MemoryEventStore(EventStore):
    """Keeps every event, since the process lives for one test run. An event's id is its index."""

    def __init__(self) -> None:
        self.events: list[tuple[str, JSONRPCMessage | None]] = []

    async def store_event(self, stream_id: str, message: JSONRPCMessage | None) -> str:
        self.events.append((stream_id, message))
        return str(len(self.events) - 1)

    async def replay_events_after(self, last_event_id: str, send_callback: EventCallback) -> str | None:
        if not last_event_id.isdecimal() or (last := int(last_event_id)) >= len(self.events):
            return None
        resumed, _ = self.events[last]
        for index, (stream_id, message) in enumerate(self.events):
            # A priming event has no message.
            if index > last and stream_id == resumed and message is not None:
                await send_callback(EventMessage(message, str(index)))
        return resumed
