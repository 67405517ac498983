"""Requests that are wrong in themselves. They store nothing, but their error codes are public names."""

from ..agent import STATELESS_REVISION, expect, request
from .stage import Stage


def make_mistakes(stage: Stage) -> None:
    agent = stage.agent
    expect(agent.tool(server="missing"), "mcp_server_not_found")
    expect(agent.chat("missing"), "model_not_found")
    expect(agent.hop("missing"), "A2A_AGENT_NOT_FOUND")
    expect(agent.hop(chain="damaged"), "A2A_DELEGATION_CHAIN_INVALID")
    expect(agent.send("GET", "/missing"), "route_not_found")
    expect(agent.send("GET", "/mcp/crm/tools/call"), "method_not_allowed")
    expect(agent.send("POST", "/mcp/crm/tools/call", b"{"), "mcp_malformed_json")
    expect(agent.send("POST", "/mcp/crm/tools/call", {}), "mcp_invalid_request")
    expect(agent.in_session("x" * 300).tool(), "mcp_invalid_session_id")
    expect(agent.tool_in_transport("/mcp/crm", "damaged", "any"), "mcp_transport_session_not_found")
    expect(agent.mcp("/mcp", request("prompts/list", {})), "mcp_method_not_found")
    expect(agent.mcp("/mcp", request("tools/call", {"name": "missing"})), "mcp_tool_not_found")
    push = request("CreateTaskPushNotificationConfig", {"taskId": "1"})
    expect(agent.send("POST", "/a2a/pricing", push), "A2A_PUSH_NOT_SUPPORTED")

    listing = request("tools/list", {})
    expect(agent.mcp("/mcp", listing, {"Origin": "https://other.example.com"}), "origin_not_allowed")
    expect(agent.mcp("/mcp", listing, {"Mcp-Method": "ping"}), "mcp_header_mismatch")
    expect(agent.mcp("/mcp", listing, {"Mcp-Protocol-Version": "2020-01-01"}), "mcp_unsupported_revision")
    without_meta = {"Mcp-Protocol-Version": STATELESS_REVISION, "Mcp-Method": "tools/list"}
    expect(agent.mcp("/mcp", listing, without_meta), "mcp_invalid_params")
