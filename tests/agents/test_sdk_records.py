"""What is on record after a conversation through the official SDKs: its calls, results and session."""

from harness.workspace import Workspace
from scripted_model.script import Text, WebSearch
from sdk_clients.client import TOOL, Client, bash
from sdk_clients.kinds import EACH_API, EACH_MEMORY, Kind, for_clients, of_apis


@for_clients(EACH_MEMORY)
def test_each_result_is_recorded_once(workspace: Workspace, client: Client) -> None:
    calls = [bash("ls"), bash("pwd")], [bash("date")]
    workspace.model.will_answer(*calls, [Text("All done.")], [Text("You are welcome.")])

    client.report(client.report(client.say("Look around")))
    client.say("Thank you")

    rows = [
        (row["plane"], row["serverId"], row["toolName"], row["outcome"]) for row in workspace.local_calls()
    ]
    assert rows == [("local", "client", TOOL, "success")] * 3
    intents, results = workspace.events("LOCAL_TOOL_INTENT"), workspace.events("LOCAL_TOOL_RESULT")
    assert len(intents) == 3
    assert sorted(event["callId"] for event in results) == sorted(event["callId"] for event in intents)
    [session] = workspace.sessions()
    assert (session["localToolCallCount"], session["callCount"], session["toolCallCount"]) == (3, 4, 0)


@for_clients(EACH_API)
def test_a_request_that_is_sent_again_adds_no_result(workspace: Workspace, client: Client) -> None:
    workspace.model.will_answer([bash("ls")], [Text("All done.")], [Text("All done, again.")])
    heard = client.say("Look around")
    earlier = list(client.history)

    client.report(heard)
    client.history = earlier
    client.report(heard)

    assert len(workspace.events("LOCAL_TOOL_RESULT")) == 1
    assert len(workspace.sessions()) == 1


@for_clients(of_apis("messages"))
def test_a_result_can_be_an_error(workspace: Workspace, client: Client) -> None:
    workspace.model.will_answer([bash("make")], [Text("It failed.")])
    [call] = client.say("Build it").calls

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "No makefile", "is_error": True}
    client.send([{"role": "user", "content": [result]}])

    assert [row["outcome"] for row in workspace.local_calls()] == ["error"]


@for_clients(of_apis("messages", "responses"))
def test_a_tool_that_the_provider_ran_is_only_recorded(workspace: Workspace, client: Client) -> None:
    workspace.set_policies({"id": "no-tools", "planes": ["local"], "action": "deny"})
    workspace.model.will_answer([WebSearch("weather"), Text("It rains.")], [Text("You are welcome.")])

    assert client.say("Does it rain?").text == "It rains."
    client.say("Thank you")

    assert b"weather" in workspace.model.turns[1].request.body
    [row] = workspace.local_calls()
    assert (row["serverId"], row["toolName"], row["decision"]) == ("provider", "web_search", "ALLOW")


@for_clients(EACH_MEMORY)
def test_a_continued_text_conversation_is_one_session(workspace: Workspace, client: Client) -> None:
    workspace.model.will_answer([Text("Hello.")], [Text("Fine.")], [Text("Goodbye.")])

    for text in "Hello", "How are you?", "Goodbye":
        client.say(text)

    assert [session["modelCallCount"] for session in workspace.sessions()] == [3]
    assert [event["sessionSource"] for event in workspace.events("LLM_CALL_INTENT")] == ["conversation"] * 3


@for_clients(EACH_MEMORY)
def test_two_runs_with_the_same_prompt_are_two_sessions(workspace: Workspace, kind: Kind) -> None:
    one, other = kind.connect(workspace), kind.connect(workspace)
    workspace.model.will_answer([bash("ls")], [bash("ls")], *[[Text("All done.")]] * 2)

    heard_by_one, heard_by_other = one.say("Look around"), other.say("Look around")
    one.report(heard_by_one)
    other.report(heard_by_other)

    counts = [(session["modelCallCount"], session["localToolCallCount"]) for session in workspace.sessions()]
    assert counts == [(2, 1), (2, 1)]


@for_clients(EACH_API)
def test_two_text_conversations_that_open_alike_stay_apart(workspace: Workspace, kind: Kind) -> None:
    one, other = kind.connect(workspace), kind.connect(workspace)
    workspace.model.will_answer([Text("Hello.")], [Text("Good day.")], *[[Text("Fine.")]] * 2)

    for text in "Hello", "How are you?":
        one.say(text)
        other.say(text)

    assert [session["modelCallCount"] for session in workspace.sessions()] == [2, 2]
