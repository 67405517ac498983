"""A Slack incoming webhook."""

import re
from typing import Any

from .exchange import Outcome, Request, nodes
from .shapes import URL, fault


def plain_text(most: int) -> dict[str, object]:
    return {"type": "plain_text", "text": f".{{1,{most}}}", "emoji?": bool}


def any_text(most: int) -> list[dict[str, object]]:
    return [plain_text(most), {"type": "mrkdwn", "text": f".{{1,{most}}}", "verbatim?": bool}]


ID = ".{1,255}"
BUTTON = {
    "type": "button",
    "text": plain_text(75),
    "url?": "(?=.{1,3000}$)" + URL,
    "action_id?": ID,
    "value?": ".{1,2000}",
    "style?": "primary|danger",
}
BLOCKS: list[dict[str, object]] = [
    {"type": "section", "text": any_text(3000), "fields?": (any_text(2000), 10), "accessory?": BUTTON},
    {"type": "section", "fields": (any_text(2000), 10), "accessory?": BUTTON},
    {"type": "header", "text": plain_text(150)},
    {"type": "context", "elements": (any_text(3000), 10)},
    {"type": "actions", "elements": (BUTTON, 25)},
    {"type": "divider"},
]
MESSAGE = {
    "text?": ".{0,40000}",
    "blocks?": ([block | {"block_id?": ID} for block in BLOCKS], 50),
    "parse?": "none|full",
    "mrkdwn?": bool,
    "unfurl_links?": bool,
    "unfurl_media?": bool,
}

MARKUP = r"<[^<>]+>"
# Slack links bare domains too. Any dotted name counts here, to err on the safe side.
BARE_LINK = r"\b[a-zA-Z]+://[^\s<>]+|\b(?:[\w-]+\.)+[a-zA-Z]{2,}\b[^\s<>]*"
NAME = r"(?<![\w&])[@#]\w[\w-]*"
ALL_THAT_IS_PARSED = f"{MARKUP}|{BARE_LINK}|{NAME}"


class Slack:
    def receive(self, request: Request) -> Outcome:
        message = request.json()
        if not request.is_json():
            return Outcome(400, "invalid_payload", "Content-Type must be application/json")
        if problem := fault(message, MESSAGE):
            code = "invalid_blocks" if problem.startswith("body.blocks") else "invalid_payload"
            return Outcome(400, code, problem)
        if not message.get("text") and "blocks" not in message:
            return Outcome(400, "no_text", "no text")
        texts = nodes(message, "plain_text") + nodes(message, "mrkdwn")
        lines = [line for text in texts for line in text["text"].splitlines()]
        return Outcome(200, "ok", lines=lines, live=live(message))


def live(message: Any) -> list[str]:
    # Webhooks are reported to ignore "parse", and "mrkdwn": false may only stop styling.
    pattern = ALL_THAT_IS_PARSED if message.get("parse") == "full" else f"{MARKUP}|{BARE_LINK}"
    found = re.findall(pattern, message.get("text", ""))
    for text in nodes(message, "mrkdwn"):
        found += re.findall(MARKUP if text.get("verbatim") else ALL_THAT_IS_PARSED, text["text"])
    return found
