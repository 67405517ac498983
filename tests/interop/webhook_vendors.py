"""Stand in for Slack incoming webhooks, PagerDuty Events v2 and Splunk HEC, and record every request.

Stricter than the vendors: it refuses unknown fields, and anything they would cut short.
"""

import argparse
import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--record", required=True, metavar="FILE", help="gains one JSON line per request")
parser.add_argument("--token", required=True, help="HEC token and routing key: 32 letters or digits")
args = parser.parse_args()


def fault(value, rule, path="body") -> str | None:
    """Say how `value` breaks `rule`: a type, a regex, (item rule, most), [alternatives] or {key: rule}."""
    if isinstance(rule, list):
        faults = [fault(value, choice, path) for choice in rule]
        return "; or ".join(dict.fromkeys(faults)) if all(faults) else None
    if isinstance(rule, str):
        fits = isinstance(value, str) and re.fullmatch(rule, value, re.DOTALL)
        return None if fits else f"{path} must match {rule}"
    if isinstance(rule, tuple):
        if not isinstance(value, list) or not 1 <= len(value) <= rule[1]:
            return f"{path} must list 1 to {rule[1]} items"
        faults = (fault(item, rule[0], f"{path}[{index}]") for index, item in enumerate(value))
    elif isinstance(rule, dict) and isinstance(value, dict):
        # A key that ends in "?" is optional.
        rules = {key.rstrip("?"): rule[key] for key in rule if key[-1] != "?" or key[:-1] in value}
        faults = [fault(value.get(key), rules[key], f"{path}.{key}") for key in rules]
        faults += [f"{path}.{key} is unknown" for key in value if key not in rules]
    else:
        kind = dict if isinstance(rule, dict) else rule
        return None if type(value) is kind else f"{path} must be {kind.__name__}"
    return next(filter(None, faults), None)


def text(most: int) -> list[dict]:
    plain = {"type": "plain_text", "text": f".{{1,{most}}}", "emoji?": bool}
    return [plain, {"type": "mrkdwn", "text": plain["text"], "verbatim?": bool}]


ID, URL = ".{1,255}", "https?://[^ ]+"
BUTTON = {"type": "button", "text": text(75)[0], "url?": "(?=.{1,3000}$)" + URL, "action_id?": ID}
BUTTON |= {"value?": ".{1,2000}", "style?": "primary|danger"}
BLOCKS = [
    {"type": "section", "text": text(3000), "fields?": (text(2000), 10), "accessory?": BUTTON},
    {"type": "section", "fields": (text(2000), 10), "accessory?": BUTTON},
    {"type": "header", "text": text(150)[0]},
    {"type": "context", "elements": (text(3000), 10)},
    {"type": "actions", "elements": (BUTTON, 25)},
    {"type": "divider"},
]
MESSAGE = {"text?": ".{0,40000}", "blocks?": ([block | {"block_id?": ID} for block in BLOCKS], 50)}
MESSAGE |= {"parse?": "none|full", "mrkdwn?": bool, "unfurl_links?": bool, "unfurl_media?": bool}
# Slack links bare domains too. Any dotted name counts here, to err on the safe side.
MARKUP, BARE = r"<[^<>]+>", r"|\b[a-zA-Z]+://[^\s<>]+|\b(?:[\w-]+\.)+[a-zA-Z]{2,}\b[^\s<>]*"
NAMES = r"|(?<![\w&])[@#]\w[\w-]*"

PAYLOAD = {"summary": r"(?=\s*\S).{1,1024}", "source": r"\s*\S.*", "severity": "critical|error|warning|info"}
PAYLOAD |= {"component?": str, "group?": str, "class?": str, "custom_details?": dict}
PAYLOAD |= {"timestamp?": r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:?\d\d)"}
TRIGGER = {"event_action": "trigger", "routing_key": "[A-Za-z0-9]{32}", "dedup_key?": ID, "payload": PAYLOAD}
TRIGGER |= {"client?": str, "client_url?": URL, "links?": ({"href": URL, "text?": str}, 2**19)}
TRIGGER |= {"images?": ({"src": "https://.+", "href?": URL, "alt?": str}, 2**19)}
RESOLVE = {key.rstrip("?") + "?": rule for key, rule in TRIGGER.items() if key != "event_action"}
RESOLVE |= {"event_action": "acknowledge|resolve", "routing_key": TRIGGER["routing_key"], "dedup_key": ID}

EVENT = {"event": [str, dict], "time?": [int, float, r"\d+(\.\d+)?"], "fields?": dict}
EVENT |= {"host?": str, "source?": str, "sourcetype?": str, "index?": str}
SCALAR = [str, int, float, bool]


def objects(raw: bytes) -> list:
    """Parse JSON values laid end to end. A last None marks where the input stops being JSON."""
    found, decoder = [], json.JSONDecoder(parse_constant=int)  # int() refuses NaN and Infinity.
    try:
        rest = raw.decode()
        while rest := rest.lstrip(" \t\r\n"):
            value, end = decoder.raw_decode(rest)
            found.append(value)
            rest = rest[end:]
    except ValueError:
        found.append(None)
    return found


def live(node) -> list[str]:
    if isinstance(node, dict) and node.get("type") == "mrkdwn":
        return re.findall(MARKUP if node.get("verbatim") else MARKUP + BARE + NAMES, str(node.get("text")))
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else []
    return [found for child in children for found in live(child)]


def slack(headers, size: int, body) -> tuple:
    if problem := fault(headers.get_content_type(), "application/json", "Content-Type") or fault(body, dict):
        return 400, "invalid_payload", problem
    if problem := fault(body, MESSAGE):
        return 400, "invalid_blocks" if problem.startswith("body.blocks") else "invalid_payload", problem
    return (200, "ok", None) if body.get("text") or "blocks" in body else (400, "no_text", "no text")


def pagerduty(headers, size: int, body) -> tuple:
    problem = "body exceeds 512 KB" if size > 512_000 else fault(body, [TRIGGER, RESOLVE])
    if problem:
        answer = {"status": "invalid event", "message": "Event object is invalid", "errors": [problem]}
        return 400, answer, problem
    if body["routing_key"] != args.token:
        return 400, "Invalid routing key", "wrong routing key"
    key = body.get("dedup_key", uuid.uuid4().hex)
    return 202, {"status": "success", "message": "Event processed", "dedup_key": key}, None


def splunk(headers, size: int, batch: list) -> tuple:
    def refuse(status: int, code: int, words: str, why: str | None = None, index: int | None = None) -> tuple:
        where = {} if index is None else {"invalid-event-number": index}
        return status, {"text": words, "code": code} | where, why or words

    # The default of older Splunk versions. Newer ones take more.
    if size > 1_000_000:
        return 413, f"Content-Length of {size} too large (maximum is 1000000)", "body exceeds 1 MB"
    if not (authorization := headers["Authorization"]):
        return refuse(401, 2, "Token is required")
    if not authorization.startswith("Splunk "):
        return refuse(401, 3, "Invalid authorization")
    if authorization != f"Splunk {args.token}":
        return refuse(403, 4, "Invalid token")
    for index, item in enumerate(batch):
        if isinstance(item, dict) and "event" not in item:
            return refuse(400, 12, "Event field is required", index=index)
        if isinstance(item, dict) and item["event"] in ("", None, {}):
            return refuse(400, 13, "Event field cannot be blank", index=index)
        if why := fault(item, EVENT, f"body[{index}]"):
            return refuse(400, 6, "Invalid data format", why, index)
        if any(fault(value, [*SCALAR, (SCALAR, size)]) for value in item.get("fields", {}).values()):
            return refuse(400, 15, "Error in handling indexed fields", index=index)
    return (200, {"text": "Success", "code": 0}, None) if batch else refuse(400, 5, "No data")


VENDORS = {"/slack": slack, "/v2/enqueue": pagerduty, "/services/collector/event": splunk}
recording = threading.Lock()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not (vendor := VENDORS.get(self.path)):
            return self.send_error(404)
        values = objects(raw)
        body = values if vendor is splunk else values[0] if len(values) == 1 else None
        status, answer, problem = vendor(self.headers, len(raw), body)
        line = {"vendor": vendor.__name__, "status": status, "problem": problem, "body": body}
        if vendor is slack:
            message = body if isinstance(body, dict) else {}
            # Webhooks are reported to ignore "parse", and "mrkdwn": false may only stop styling.
            extra = BARE + NAMES if message.get("parse") == "full" else BARE
            line["live"] = re.findall(MARKUP + extra, str(message.get("text"))) + live(message.get("blocks"))
        with recording, open(args.record, "a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        reply = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response_only(status)
        self.send_header("Content-Type", "text/plain" if isinstance(answer, str) else "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


ThreadingHTTPServer(("127.0.0.1", args.port), Handler).serve_forever()
