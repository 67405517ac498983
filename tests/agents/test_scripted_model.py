"""The scripted model refuses what the real providers refuse. Other tests rely on that."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import pytest
from harness.server import Request
from scripted_model.provider import ScriptedModel
from scripted_model.script import Call, Text, Thinking

USER = {"role": "user", "content": "Hello"}
# A fault is a change to a valid conversation, and a part of the refusal that it must bring.
Fault = tuple[Callable[[Any], object], str]


class Api:
    """One route of a model whose first answer is some thinking and a call."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.model = ScriptedModel()
        self.model.will_answer([Thinking(), Call("look", {})], [Text("All done.")])

    def post(self, **body: object) -> tuple[int, Any]:
        request = {"model": "scripted", "tools": [{"name": "look"}], **body}
        reply = self.model.reply(Request("POST", self.path, json.dumps(request).encode()))
        return reply.status, json.loads(b"".join(reply.pieces))

    def accepts(self, **body: object) -> Any:
        status, answer = self.post(**body)
        assert status == 200, answer
        return answer

    def refuses(self, problem: str, **body: object) -> None:
        status, answer = self.post(**body)
        assert status == 400 and problem in answer["error"]["message"], answer
        assert self.model.refusals == [answer["error"]["message"]]

    def refuses_only_with(self, fault: Fault, field: str, valid: Sequence[object], **rest: object) -> None:
        change, problem = fault
        changed = json.loads(json.dumps(valid))
        change(changed)
        self.refuses(problem, **{field: changed}, **rest)
        self.accepts(**{field: valid}, **rest)


def for_faults(faults: dict[str, Fault]) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("fault", faults.values(), ids=faults)


def output_for(call: Any) -> dict[str, str]:
    return {"type": "function_call_output", "call_id": call["call_id"], "output": "ok"}


@for_faults(
    {
        "call without result": (lambda m: m[2].update(USER), "without `tool_result`"),
        "call at the end": (lambda m: m.pop(), "without `tool_result`"),
        "result without call": (lambda m: m[1].update(content="Hello"), "has no `tool_use`"),
        "altered thinking": (lambda m: m[1]["content"][0].update(thinking="Other"), "invalid `signature`"),
        "unsigned thinking": (lambda m: m[1]["content"][0].pop("signature"), "invalid `signature`"),
        "missing thinking": (lambda m: m[1]["content"].pop(0), "cannot be modified"),
        "thinking alone": (lambda m: m[1]["content"].pop(), "final block"),
        "empty content": (lambda m: m[1].update(content=[]), "non-empty content"),
        "empty text": (lambda m: m[1]["content"].append({"type": "text", "text": ""}), "must be non-empty"),
    }
)
def test_messages(fault: Fault) -> None:
    api = Api("/v1/messages")
    content = api.accepts(messages=[USER])["content"]
    result = {"type": "tool_result", "tool_use_id": content[1]["id"], "content": "ok"}
    valid = [USER, {"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    api.refuses_only_with(fault, "messages", valid)


@for_faults(
    {
        "call without result": (lambda m: m[2].update(USER), "without `tool` messages"),
        "call at the end": (lambda m: m.pop(), "without `tool` messages"),
        "result without call": (lambda m: m.pop(1), "has no call"),
        "empty calls": (lambda m: m[1].update(tool_calls=[]), "`tool_calls` must be non-empty"),
        "empty content": (lambda m: m[1].pop("tool_calls"), "`content` must be non-empty"),
    }
)
def test_chat(fault: Fault) -> None:
    api = Api("/v1/chat/completions")
    message = api.accepts(messages=[USER])["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "ok"}
    api.refuses_only_with(fault, "messages", [USER, message, result])


@for_faults(
    {
        "call without output": (lambda i: i.pop(), "no tool output"),
        "output without call": (lambda i: i[3].update(call_id="call_other"), "no tool call"),
        "output twice": (lambda i: i.append(i[3]), "no tool call"),
        "reasoning without follower": (lambda i: i.insert(2, USER), "required following item"),
        "reasoning with another follower": (lambda i: i[2].update(id="fc_other"), "required following item"),
        "follower without reasoning": (lambda i: i.pop(1), "required reasoning item"),
        "unknown reasoning": (lambda i: i[1].update(id="rs_other"), "not found"),
        "unknown reference": (lambda i: i.append({"type": "item_reference", "id": "msg_other"}), "not found"),
        "id of another type": (lambda i: i[0].update(id="fc_other"), "begins with msg"),
        "item twice": (lambda i: i.append(i[2]), "twice"),
        "empty content": (lambda i: i[0].update(content=[]), "must be non-empty"),
    }
)
def test_responses(fault: Fault) -> None:
    api = Api("/v1/responses")
    reasoning, call = api.accepts(input=[USER])["output"]
    api.refuses_only_with(fault, "input", [USER, reasoning, call, output_for(call)])


@for_faults(
    {
        "altered reasoning": (lambda i: i[1].update(encrypted_content="other"), "could not be verified"),
        "reasoning by id alone": (lambda i: i[1].pop("encrypted_content"), "not found"),
        "reasoning without follower": (lambda i: i.insert(2, USER), "required following item"),
        "follower without reasoning": (lambda i: i.pop(1), "required reasoning item"),
    }
)
def test_responses_that_are_not_stored(fault: Fault) -> None:
    api = Api("/v1/responses")
    reasoning, call = api.accepts(input=[USER], store=False, include=["reasoning.encrypted_content"])[
        "output"
    ]
    api.refuses_only_with(fault, "input", [USER, reasoning, call, output_for(call)], store=False)


@pytest.mark.parametrize("link", ["previous_response_id", "conversation"])
def test_a_stored_call_needs_its_output(link: str) -> None:
    api = Api("/v1/responses")
    conversation = api.model.new_conversation()
    response = api.accepts(input="Hello", conversation=conversation)
    earlier = {link: conversation if link == "conversation" else response["id"]}

    api.refuses("no tool output", input=[USER], **earlier)
    api.accepts(input=[output_for(response["output"][1]), USER], **earlier)


def test_a_response_that_was_not_stored_cannot_be_followed() -> None:
    api = Api("/v1/responses")
    response = api.accepts(input="Hello", store=False)
    api.refuses("not found", input=[output_for(response["output"][1])], previous_response_id=response["id"])
