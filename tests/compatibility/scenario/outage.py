"""Flightdeck goes down and then the gateway crashes, so its directory holds what Postgres lacks."""

from concurrent.futures import ThreadPoolExecutor

from benchmark.processes import require, wait_for

from ..agent import ALLOWED, code, expect
from ..deployment import wait_until_shipped
from .approvals import hold_on_every_plane
from .calls import loop
from .stage import Stage


def crash_in_an_outage(stage: Stage) -> None:
    deployment = stage.deployment
    with ThreadPoolExecutor() as background:

        def start_endless_call(session: str) -> None:
            background.submit(stage.agent.in_session(session).tool, "never_answer")
            wait_for("the call to reach its server", lambda: is_running(stage, session))

        try:
            start_endless_call("cut-off-after-shipping")
            wait_until_shipped(deployment.gateway)
            deployment.flightdeck.stop()
            call_without_flightdeck(stage)
            start_endless_call("cut-off-before-shipping")
        finally:
            # This also ends the two calls.
            deployment.gateway.stop()


def is_running(stage: Stage, session: str) -> bool:
    sent = stage.upstream.received("/mcp")
    return any(b"never_answer" in call.body and call.headers["x-session-id"] == session for call in sent)


def call_without_flightdeck(stage: Stage) -> None:
    assert stage.agent.in_session("spooled").call_every_plane() == ALLOWED
    expect(stage.agent_of("session-usd", "spent-in-outage").chat(), "ok")
    loop(stage.agent.in_session("auto-killed-in-outage"))

    codes = [code(answer) for answer in hold_on_every_plane(stage.agent.in_session("unavailable"))]
    require(all(it.lower().endswith("approval_unavailable") for it in codes), f"held calls got {codes}")
    # This workspace approves by default.
    expect(stage.agent_of("timeouts", "released").tool("payment_refund"), "ok")
