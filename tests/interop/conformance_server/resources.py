"""Resources, a template, and handshake-era subscriptions."""

import json
from base64 import b64decode

from app import acknowledge, server
from mcp_types import SubscribeRequestParams, UnsubscribeRequestParams
from samples import RED_PIXEL

# No resource ever changes, so there are no subscribers to remember.
acknowledge("resources/subscribe", SubscribeRequestParams)
acknowledge("resources/unsubscribe", UnsubscribeRequestParams)


@server.resource("test://static-text", mime_type="text/plain")
def static_text() -> str:
    """A text resource."""
    return "This is the content of the static text resource."


@server.resource("test://static-binary", mime_type="image/png")
def static_binary() -> bytes:
    """A binary resource."""
    return b64decode(RED_PIXEL.data)


@server.resource("test://watched-resource", mime_type="text/plain")
def watched_resource() -> str:
    """A resource to subscribe to."""
    return "This resource can be watched."


@server.resource("test://template/{id}/data", mime_type="application/json")
def template(id: str) -> str:
    """A resource that quotes the id in its URI."""
    return json.dumps({"id": id, "templateTest": True, "data": f"Data for ID: {id}"})
