"""The types and fields of the audit events and webhooks that the scenario caused."""

import json
from collections.abc import Iterator

from ..recording import lines
from ..scenario.stage import Stage
from ..upstream import Upstream
from .fields import fields


def of_audit(stage: Stage) -> Iterator[str]:
    events = []
    for line in map(json.loads, lines(stage.admin.send("GET", "audit/export").text)):
        yield from (f"export line has {field}" for field in fields(line))
        if "event" in line:
            events.append(json.loads(line["event"]))
        else:
            yield from (f"checkpoint has {field}" for field in fields(json.loads(line["checkpoint"])))
    # The events of the outage are only in the spool.
    for file in stage.deployment.gateway_directory.glob("spool/*.jsonl"):
        events += [json.loads(line) for line in file.read_bytes().split(b"\n") if line]

    for event in events:
        yield f"event {event['type']}"
        yield from (f"event {event['type']} has {field}" for field in fields(event))


def of_webhooks(upstream: Upstream) -> Iterator[str]:
    """Only the `json` format is Arrestor's own."""
    for request in upstream.received("/hooks/json"):
        body = request.json()
        yield from (f"webhook {body['type']} has {field}" for field in fields(body))
        yield from (f"webhook header {name}" for name in request.headers if name.startswith("webhook-"))
