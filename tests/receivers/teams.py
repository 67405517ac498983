"""The webhook of a Microsoft Teams workflow, which posts an Adaptive Card.

A workflow answers 202 before it looks at the card, so a bad card shows only as the outcome's `problem`.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from .exchange import Outcome, Request, nodes
from .shapes import ANY_NUMBER, URL, fault

# The query is signed, so it must arrive as it was given.
SIGNED_QUERY = "api-version=1&sp=%2Ftriggers%2Fmanual%2Frun&sv=1.0&sig=the-workflows-signature"
MAX_CARD_BYTES = 28_672

FONT = {
    "size?": "(?i)default|small|medium|large|extraLarge",
    "weight?": "(?i)default|lighter|bolder",
    "color?": "(?i)default|dark|light|accent|good|warning|attention",
    "fontType?": "(?i)default|monospace",
    "isSubtle?": bool,
}
PLACEMENT = {"spacing?": "(?i)default|none|small|medium|large|extraLarge|padding", "separator?": bool}
TEXT_RUN = {"type": "TextRun", "text": ".+", "italic?": bool, **FONT}
ELEMENTS = [
    {"type": "TextBlock", "text": ".+", "wrap?": bool, **FONT, **PLACEMENT},
    {"type": "RichTextBlock", "inlines": (TEXT_RUN, ANY_NUMBER), **PLACEMENT},
    {"type": "FactSet", "facts": ({"title": ".+", "value": ".+"}, ANY_NUMBER), **PLACEMENT},
]
BUTTON = {"type": r"Action\.OpenUrl", "title": ".+", "url": URL, "style?": "default|positive|destructive"}
CARD = {
    "type": "AdaptiveCard",
    "$schema?": r"https?://adaptivecards\.io/schemas/adaptive-card\.json",
    # A RichTextBlock needs 1.2, and workflows are reported not to show 1.5.
    "version": r"1\.[234]",
    "body": (ELEMENTS, ANY_NUMBER),
    "actions?": (BUTTON, range(7)),
    # Without `entities` here, nothing in the card is a mention.
    "msteams?": {"width": "(?i)full"},
}
ATTACHMENT = {
    "contentType": r"application/vnd\.microsoft\.card\.adaptive",
    "contentUrl?": type(None),
    "content": CARD,
}
MESSAGE = {"type": "message", "attachments": (ATTACHMENT, 1)}

# Dates are expanded even in a TextRun. Bare links count too, to err on the safe side.
LIVE_IN_ANY_TEXT = r"\{\{(?:DATE|TIME)\(.*?\)\}\}|\w+://\S+"
LIVE_IN_MARKDOWN = rf"{LIVE_IN_ANY_TEXT}|\[.*?\]\(.*?\)|\*\S.*?\*|\b_\S.*?_\b|<\w.*?>"


@dataclass
class Teams:
    is_switched_on: bool = True

    def receive(self, request: Request) -> Outcome:
        if request.query != SIGNED_QUERY:
            return refusal(401, "AuthorizationFailed")
        if "Authorization" in request.headers:
            return refusal(401, "DirectApiRequestHasMoreThanOneAuthorization")
        if not self.is_switched_on:
            return refusal(400, "WorkflowTriggerIsNotEnabled")
        message = request.json()
        if message is None or not request.is_json():
            return refusal(400, "InvalidRequestContent")

        if problem := fault(message, MESSAGE):
            return Outcome(202, "", problem)
        card = message["attachments"][0]["content"]
        if (size := posted_size(card)) > MAX_CARD_BYTES:
            return Outcome(202, "", f"the card takes {size} of {MAX_CARD_BYTES} bytes")
        return Outcome(202, "", lines=lines(card), live=live(card))


def refusal(status: int, code: str) -> Outcome:
    return Outcome(status, {"error": {"code": code, "message": "The workflow did not run."}}, code)


def posted_size(card: Any) -> int:
    """Teams is reported to count more than was sent, about as much as the card takes in a JSON string."""
    text = json.dumps(card, ensure_ascii=False, separators=(",", ":"))
    return len(json.dumps(text, ensure_ascii=False).encode())


def markdown_texts(card: Any) -> list[str]:
    texts = [block["text"] for block in nodes(card, "TextBlock")]
    for fact_set in nodes(card, "FactSet"):
        texts += [f"{fact['title']}: {fact['value']}" for fact in fact_set["facts"]]
    return texts


def lines(card: Any) -> list[str]:
    texts = markdown_texts(card)
    for block in nodes(card, "RichTextBlock"):
        texts.append("".join(run["text"] for run in block["inlines"]))
    return "\n".join(texts).splitlines()


def live(card: Any) -> list[str]:
    found = [button["url"] for button in card.get("actions", [])]
    for text in markdown_texts(card):
        found += re.findall(LIVE_IN_MARKDOWN, text)
    for run in nodes(card, "TextRun"):
        found += re.findall(LIVE_IN_ANY_TEXT, run["text"])
    return found
