"""What the Responses API remembers, and which inputs it therefore refuses."""

from itertools import pairwise

from .dialect import Json, new_id, require

CALLS = ("function_call", "custom_tool_call", "shell_call")
OUTPUTS = tuple(f"{call}_output" for call in CALLS)
ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "shell_call": "sh",
    "web_search_call": "ws",
}


class Store:
    def __init__(self) -> None:
        self._items: dict[str, Json] = {}
        # By the id of a response or a conversation, all that has been said up to its end.
        self._histories: dict[str, list[Json]] = {}
        # The ids of each reasoning item and of the item that followed it, stored or not.
        self._pairs: list[tuple[str, str]] = []
        self._id_by_encrypted_content: dict[str, str] = {}

    def new_conversation(self) -> str:
        conversation = new_id("conv_")
        self._histories[conversation] = []
        return conversation

    def encrypt(self, reasoning_id: str) -> str:
        content = new_id("encrypted")
        self._id_by_encrypted_content[content] = reasoning_id
        return content

    def keep(self, request: Json, response: Json) -> None:
        output = response["output"]
        self._pairs += [(one["id"], other["id"]) for one, other in pairwise(output) if is_reasoning(one)]
        if request.get("store") is False:
            return
        history = self._history(request) + output
        self._histories[response["id"]] = history
        if conversation := conversation_of(request):
            self._histories[conversation] = history
        self._items |= {item["id"]: item for item in output}

    def check(self, request: Json) -> None:
        items = self._history(request)
        require(items, "`input` must be non-empty")
        ids = [item["id"] for item in items if item.get("id")]
        require(len(ids) == len(set(ids)), "an item's id is there twice")
        for item in items:
            self._check_item(item)
        for item, following in pairwise([{}, *items, {}]):
            self._check_neighbours(item, following)
        check_outputs(items)

    def _history(self, request: Json) -> list[Json]:
        """All that the model would read."""
        earlier = request.get("previous_response_id") or conversation_of(request)
        require(not earlier or earlier in self._histories, f"{earlier} was not found")
        given = request.get("input", [])
        if isinstance(given, str):
            given = [{"role": "user", "content": given}]
        return (self._histories[earlier] if earlier else []) + [self._resolve(item) for item in given]

    def _resolve(self, item: Json) -> Json:
        if item.get("type") != "item_reference":
            return {"type": "message"} | item
        require(item["id"] in self._items, f"item {item['id']} was not found")
        return self._items[item["id"]]

    def _check_item(self, item: Json) -> None:
        kind, item_id = item["type"], item.get("id")
        prefix = ID_PREFIXES.get(kind, "")
        require(not item_id or item_id.startswith(prefix), f"expected an id that begins with {prefix}")
        if kind == "message":
            require(item.get("content") not in (None, []), "`content` must be non-empty")
        elif kind == "reasoning" and item.get("encrypted_content"):
            owner = self._id_by_encrypted_content.get(item["encrypted_content"])
            require(owner and item_id in (None, owner), "the encrypted content could not be verified")
        elif kind == "reasoning":
            require(item_id in self._items, f"item {item_id} was not found")

    def _check_neighbours(self, item: Json, following: Json) -> None:
        alone = f"reasoning item {item.get('id')} was provided without its required following item"
        require(not is_reasoning(item) or is_the_models(following), alone)
        for reasoning, follower in self._pairs:
            if item.get("id") == reasoning:
                require(following.get("id") == follower, alone)
            elif following.get("id") == follower:
                require(False, f"item {follower} was provided without its required reasoning item")


def conversation_of(request: Json) -> str | None:
    conversation = request.get("conversation")
    return conversation["id"] if isinstance(conversation, dict) else conversation


def is_reasoning(item: Json) -> bool:
    return item.get("type") == "reasoning"


def is_the_models(item: Json) -> bool:
    return item.get("role") == "assistant" or item.get("type") in (*CALLS, "reasoning", "web_search_call")


def check_outputs(items: list[Json]) -> None:
    # By call id, the type of output that the call waits for.
    waiting: dict[str, str] = {}
    for item in items:
        if item["type"] in CALLS:
            waiting[item["call_id"]] = f"{item['type']}_output"
        elif item["type"] in OUTPUTS:
            expected = waiting.pop(item["call_id"], None)
            require(expected == item["type"], f"no tool call was found for the output of {item['call_id']}")
    require(not waiting, f"no tool output was found for the calls {list(waiting)}")
