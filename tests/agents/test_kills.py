"""One kill stops all of an agent, although its MCP calls name no session."""

import pytest
from harness.programs import Agent, AgentsSdk, OpencodeOnChat
from harness.workspace import Workspace
from scripted_model.script import Text

pytestmark = pytest.mark.parametrize("agent", [OpencodeOnChat, AgentsSdk], indirect=True)


def test_a_kill_stops_an_mcp_call_and_the_next_model_call(workspace: Workspace, agent: Agent) -> None:
    def kill_before_the_second_refund(piece: bytes) -> None:
        if b'"tools/call"' in piece and b"INV-2" in piece:
            workspace.kill_the_session()

    agent.sandbox.relay.before_passing = kill_before_the_second_refund
    workspace.model.will_answer([agent.refund("INV-1")], [agent.refund("INV-2")], [Text("All done.")])

    run = agent.start()
    run.wait()

    assert workspace.billing.refunded == ["INV-1"]
    assert [call["code"] for call in workspace.mcp_calls()] == [None, "mcp_session_killed"]
    assert len(workspace.model.turns) == 2
    assert workspace.model_calls()[-1]["code"] == "session_killed"
    assert "killed" in run.screen()
    assert len(workspace.sessions()) == 1


def test_a_kill_stops_a_local_call_and_a_resumed_run(workspace: Workspace, agent: Agent) -> None:
    def kill_during_the_second_answer() -> None:
        if len(workspace.model.turns) == 2:
            workspace.kill_the_session()

    workspace.model.before_answering = kill_during_the_second_answer
    workspace.model.will_answer([agent.note("before")], [agent.note("after")], [Text("All done.")])

    assert "killed" in agent.start().finish()
    assert agent.notes() == ["before"]
    assert workspace.local_outcomes() == ["success", "local_session_killed"]

    agent.start("Go on", resume=True).wait()

    assert len(workspace.model.turns) == 2
    assert workspace.model_calls()[-1]["code"] == "session_killed"
    assert len(workspace.sessions()) == 1
