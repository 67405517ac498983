"""Loops, policy, approvals and `observe`, for each of the real agents."""

from pathlib import Path

from harness import billing
from harness.programs import Agent, CodexInCodeMode
from harness.rules import ASK_BEFORE_RELEASE, LOOP_REASON, MARK, NO_RECURSIVE_RM
from harness.workspace import Workspace
from scripted_model.script import Answer, Text, Thinking


def make_folder(agent: Agent) -> Path:
    folder = agent.sandbox.project / "drafts"
    folder.mkdir()
    (folder / "draft.txt").write_text("A draft")
    return folder


def test_a_repeated_call_runs_four_times_and_the_run_ends(workspace: Workspace, agent: Agent) -> None:
    workspace.model.will_answer(*[[Thinking(), agent.note("again")]] * 10)

    screen = agent.start().finish()

    assert agent.notes() == ["again"] * 4
    assert MARK in screen and LOOP_REASON in screen
    assert len(workspace.model.turns) == 5
    assert {call["outcome"] for call in workspace.model_calls()} == {"success"}
    assert workspace.local_outcomes() == [*["success"] * 4, "local_agent_loop_detected"]
    [loop] = workspace.events("AGENT_LOOP_DETECTED")
    assert (loop["plane"], loop["loopType"]) == ("local", "repetition")
    [session] = workspace.sessions()
    assert (session["localToolCallCount"], session["toolCallCount"]) == (5, 0)


def test_a_rule_stops_rm_and_the_conversation_goes_on(workspace: Workspace, agent: Agent) -> None:
    folder = make_folder(agent)
    workspace.set_policies(NO_RECURSIVE_RM)
    workspace.model.will_answer([Thinking(), agent.shell("rm -r drafts")])

    screen = agent.start("Tidy up").finish()

    assert (folder / "draft.txt").exists()
    assert MARK in screen and str(NO_RECURSIVE_RM["message"]) in screen
    assert workspace.local_outcomes() == ["local_policy_denied"]

    workspace.model.will_answer([Thinking(), agent.note("instead")], [Text("All done.")])
    screen = agent.start("Leave a note instead", resume=True).finish()

    assert agent.notes() == ["instead"]
    assert "All done." in screen
    # The model reads what was refused.
    assert str(NO_RECURSIVE_RM["message"]).encode() in workspace.model.turns[1].request.body
    assert workspace.local_outcomes() == ["local_policy_denied", "success"]
    assert len(workspace.sessions()) == 1


def test_a_held_call_runs_once_after_approval(workspace: Workspace, agent: Agent) -> None:
    workspace.set_policies(ASK_BEFORE_RELEASE)
    workspace.model.will_answer([Thinking(), agent.note("release")], [Text("All done.")])

    run = agent.start()
    approval = workspace.pending_approval()
    assert approval["plane"] == "local"
    assert "echo release" in str(approval["arguments"])
    assert agent.notes() == []
    workspace.resolve(approval, "approve")

    assert "All done." in run.finish()
    assert agent.notes() == ["release"]
    assert len(workspace.model.turns) == 2
    assert len(workspace.approvals()) == 1
    [call] = workspace.local_calls()
    assert (call["outcome"], call["approvalId"]) == ("success", approval["id"])


def test_a_held_mcp_tool_asks_once(workspace: Workspace, agent: Agent) -> None:
    workspace.configure({"approval.required-tools": [billing.TOOL]})
    workspace.model.will_answer([Thinking(), agent.refund("INV-1")], [Text("All done.")])

    run = agent.start()
    approval = workspace.pending_approval()
    # It is held in the model's answer, where the tool's name has the agent's prefix.
    assert approval["serverId"] == billing.SERVER and approval["tool"].endswith(billing.TOOL)
    assert workspace.billing.refunded == []
    workspace.resolve(approval, "approve")

    assert "All done." in run.finish()
    assert workspace.billing.refunded == ["INV-1"]
    assert billing.RESULT.encode() in workspace.model.turns[1].request.body
    assert len(workspace.approvals()) == 1
    rows = [(row["plane"], row["toolName"]) for row in workspace.timeline() if row["plane"] != "llm"]
    # In code mode, the model asks for a script, which is a call of its own.
    script = [("local", "exec")] if isinstance(agent, CodexInCodeMode) else []
    assert rows == [*script, ("mcp", billing.TOOL)]
    [call] = workspace.mcp_calls()
    assert (call["outcome"], call["approvalId"]) == ("success", approval["id"])


def test_observe_changes_no_byte(workspace: Workspace, agent: Agent) -> None:
    folder = make_folder(agent)
    workspace.apply(settings={"local-tools.mode": "observe"}, policies=[NO_RECURSIVE_RM])
    loop = [[agent.note("again")]] * 6
    first: Answer = [Thinking(), Text("I will tidy up."), agent.shell("rm -r drafts")]
    workspace.model.will_answer(first, *loop, [Text("All done.")])

    agent.start().finish()

    assert not folder.exists()
    assert agent.notes() == ["again"] * 6
    # An answer is found by its request, so the requests are unchanged too.
    got = {exchange.request: exchange.answer for exchange in agent.sandbox.relay.exchanges()}
    assert len(workspace.model.turns) == 8
    for turn in workspace.model.turns:
        assert got.get(turn.request.body) == turn.answer

    assert workspace.local_outcomes() == ["success"] * 7
    observed = [event for event in workspace.events("*") if event.get("observed")]
    assert {event["plane"] for event in observed} == {"local"}
    assert any(event.get("loopType") == "repetition" for event in observed)
    assert any(NO_RECURSIVE_RM["id"] in event["reason"] for event in observed)
