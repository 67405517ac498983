"""A peer on the official A2A SDK (0.3, or 1.x serving both versions) that echoes each message.

A `test` member in the message's metadata steers the answer:
  reversed  text in place of the echo, spelt backwards so that no content rule sees it in the request
  piece  characters per artifact chunk
  gate   wait for POST /release after the `working` update
GET /requests lists the JSON-RPC requests so far.
"""

# This imports from both versions of the SDK, and mypy sees only one.

import argparse
import asyncio
import json
from importlib.metadata import version

import uvicorn
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryPushNotificationConfigStore, InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCard, Part
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

SDK_0 = version("a2a-sdk").startswith("0.")

if SDK_0:
    from a2a.server.apps import A2AStarletteApplication
    from a2a.utils import new_task
else:
    from a2a.helpers import new_task_from_user_message as new_task
    from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
    from google.protobuf.json_format import MessageToDict

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, required=True)
args = parser.parse_args()

requests = []
queues = {}
released = asyncio.Event()


class Echo(AgentExecutor):
    async def execute(self, context, event_queue):
        metadata = context.message.metadata if SDK_0 else MessageToDict(context.message.metadata)
        test = (metadata or {}).get("test") or {}
        if not context.current_task:
            await event_queue.enqueue_event(new_task(context.message))
        queues[context.task_id] = event_queue
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await task.start_work()
        if test.get("gate"):
            await released.wait()
        text = test.get("reversed", "")[::-1] or "echo: " + context.get_user_input()
        size = int(test.get("piece") or len(text) or 1)  # Protobuf turns every number into a float.
        for start in range(0, len(text) or 1, size):
            part = Part(text=text[start : start + size])
            await task.add_artifact([part], "reply", append=start > 0, last_chunk=start + size >= len(text))
        await task.complete()

    async def cancel(self, context, event_queue):
        if SDK_0:  # Its queue here reaches only the canceller, which would leave the sender waiting.
            event_queue = queues[context.task_id]
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def make_card(*skills):
    url = f"http://127.0.0.1:{args.port}/"
    capabilities = {"streaming": True, "push_notifications": True}
    if SDK_0:
        members = {"url": url, "supports_authenticated_extended_card": True}
    else:
        capabilities["extended_agent_card"] = True
        interface = {"url": url, "protocol_binding": "JSONRPC"}
        members = {"supported_interfaces": [interface | {"protocol_version": v} for v in ("1.0", "0.3")]}
    return AgentCard(
        name="echo",
        description="Echoes each message.",
        version="1.0.0",
        capabilities=capabilities,
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        skills=[{"id": skill, "name": skill, "description": skill, "tags": ["test"]} for skill in skills],
        **members,
    )


def sdk_routes():
    card, extended = make_card("quote", "refund"), make_card("quote", "refund", "audit")
    # With no push sender, configurations are stored and never used.
    parts = {
        "agent_executor": Echo(),
        "task_store": InMemoryTaskStore(),
        "push_config_store": InMemoryPushNotificationConfigStore(),
    }
    if SDK_0:
        return A2AStarletteApplication(card, DefaultRequestHandler(**parts), extended).routes()
    handler = DefaultRequestHandler(**parts, agent_card=card, extended_agent_card=extended)
    return create_agent_card_routes(card) + create_jsonrpc_routes(handler, "/", enable_v0_3_compat=True)


def recorded(route):
    async def endpoint(request):
        # Repeats are joined, so that a second credential cannot hide behind the first.
        headers = {name: ", ".join(request.headers.getlist(name)) for name in request.headers}
        try:
            body = json.loads(await request.body())
        except ValueError:
            body = None
        requests.append({"headers": headers, "body": body})
        return await route.endpoint(request)

    return Route("/", endpoint, methods=["POST"])


async def release(_):
    released.set()
    return JSONResponse({})


async def list_requests(_):
    return JSONResponse({"items": requests})


routes = [recorded(route) if route.path == "/" else route for route in sdk_routes()]
routes += [Route("/release", release, methods=["POST"]), Route("/requests", list_requests)]
uvicorn.run(Starlette(routes=routes), host="127.0.0.1", port=args.port, log_level="warning")
