"""One client on the official A2A SDK (0.3 or 1.x), driven by JSON lines.

Prints {"card"}, then answers each line on stdin, or reports the SDK's {"error"}:
  {"method": "send" or "stream", "text", "skill", "test"} with {"text", "taskId", "events"}
  {"method": any other, "taskId"} with {"result"}
A send with "wait": false returns before the task ends, which gives the id of a gated task.
"""

# This imports from both versions of the SDK, and mypy sees only one.

import argparse
import asyncio
import json
import sys
from importlib.metadata import version
from uuid import uuid4

from a2a import types
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from google.protobuf.json_format import MessageToDict
from httpx import AsyncClient

SDK_0 = version("a2a-sdk").startswith("0.")
PUSH_ID = "push-1"


def emit(**message):
    print(json.dumps(message), flush=True)


def dump(value):
    if isinstance(value, tuple):  # 0.3 pairs each event with the task so far.
        value = value[1] or value[0]
    return value.model_dump(mode="json", exclude_none=True) if SDK_0 else MessageToDict(value)


async def send(client, call):
    message = {"message_id": str(uuid4()), "parts": [{"text": call["text"]}]}
    if call.get("test"):
        message["metadata"] = {"test": call["test"]}
    metadata = {"skillId": call["skill"]} if call.get("skill") else None
    if SDK_0:
        events = client.send_message(types.Message(role="user", **message), request_metadata=metadata)
    else:
        message = types.Message(role="ROLE_USER", **message)
        events = client.send_message(types.SendMessageRequest(message=message, metadata=metadata))
    texts, task_id, count = {}, None, 0
    async for event in events:
        count += 1
        # 1.x wraps each event in a member that names its kind.
        body = dump(event) if SDK_0 else next(iter(dump(event).values()))
        task_id = body.get("taskId") or body.get("id") or task_id
        for artifact in [body["artifact"]] if "artifact" in body else body.get("artifacts", []):
            before = texts.get(artifact["artifactId"], "") if body.get("append") else ""
            texts[artifact["artifactId"]] = before + "".join(p.get("text", "") for p in artifact["parts"])
    return {"text": "".join(texts.values()), "taskId": task_id, "events": count}


def methods(client, task):
    push = {"id": PUSH_ID, "url": f"{args.url.rstrip('/')}/push"}
    if SDK_0:
        return {
            "get": lambda: client.get_task(types.TaskQueryParams(id=task)),
            "cancel": lambda: client.cancel_task(types.TaskIdParams(id=task)),
            "subscribe": lambda: client.resubscribe(types.TaskIdParams(id=task)),
            "set_push": lambda: client.set_task_callback(
                types.TaskPushNotificationConfig(task_id=task, push_notification_config=push)
            ),
            "get_push": lambda: client.get_task_callback(
                types.GetTaskPushNotificationConfigParams(id=task, push_notification_config_id=PUSH_ID)
            ),
            "extended_card": client.get_card,
        }
    return {
        "get": lambda: client.get_task(types.GetTaskRequest(id=task)),
        "cancel": lambda: client.cancel_task(types.CancelTaskRequest(id=task)),
        "subscribe": lambda: client.subscribe(types.SubscribeToTaskRequest(id=task)),
        "list": lambda: client.list_tasks(types.ListTasksRequest()),
        "set_push": lambda: client.create_task_push_notification_config(
            types.TaskPushNotificationConfig(task_id=task, **push)
        ),
        "get_push": lambda: client.get_task_push_notification_config(
            types.GetTaskPushNotificationConfigRequest(task_id=task, id=PUSH_ID)
        ),
        "extended_card": lambda: client.get_extended_agent_card(types.GetExtendedAgentCardRequest()),
    }


async def perform(http, card, call):
    method = call["method"]
    # A client for each call, because streaming is fixed at creation and 0.3 caches the extended card.
    config = ClientConfig(httpx_client=http, streaming=method != "send", polling=call.get("wait") is False)
    client = ClientFactory(config).create(card)
    if method in ("send", "stream"):
        return await send(client, call)
    pending = methods(client, call.get("taskId"))[method]()
    if method == "subscribe":
        return {"result": [dump(event) async for event in pending]}
    return {"result": dump(await pending)}


def emit_error(error):
    emit(error={"class": type(error).__name__, "message": str(error)})


async def main():
    headers = {"Authorization": f"Bearer {args.key}"}
    if args.session:
        headers["X-Session-Id"] = args.session
    # Without trust_env, a proxy setting cannot divert loopback calls.
    async with AsyncClient(headers=headers, timeout=60, trust_env=False) as http:
        try:
            card = await A2ACardResolver(http, args.url).get_agent_card()
        except Exception as error:
            emit_error(error)
            sys.exit(1)
        emit(card=dump(card))
        while line := await asyncio.to_thread(sys.stdin.buffer.readline):
            try:
                # 0.3 ignores the HTTP client's timeout when it subscribes.
                emit(**await asyncio.wait_for(perform(http, card, json.loads(line)), 60))
            except Exception as error:  # The SDKs' errors have no common base.
                emit_error(error)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url")
parser.add_argument("--key", required=True)
parser.add_argument("--session")
args = parser.parse_args()
asyncio.run(main())
