"""What operators store: a restore, edits of every resource, people, and stops."""

from datetime import datetime, timedelta, timezone

from ..admin import Admin, Browser
from ..agent import KILLED, approval_id, expect
from ..deployment import wait_until_shipped
from ..fleet import BILLING, CRM, OPENAI, WEBHOOKS, key
from .stage import Stage

CONFINED_URL = "https://confined.invalid/"
PLATFORM_ROLES = ["owner", "policy-admin"]
WORKSPACE_ROLES = ["admin", "developer", "reviewer", "viewer"]


def in_a_week(stage: Stage) -> str:
    now = datetime.fromtimestamp(int(stage.deployment.site.clock.now()), timezone.utc)
    return (now + timedelta(days=7)).isoformat()


def restore_a_backup(stage: Stage) -> None:
    """Leaves a later epoch, gaps in the chains, a voided approval and a kill that a gateway handed back."""
    deployment = stage.deployment
    approval_id(stage.agent.in_session("restored").tool("payment_refund"))
    backup = deployment.postgres.dump()

    stage.kill("recovered", ttlSeconds=0)
    expect(stage.agent.in_session("lost").tool(), "ok")
    wait_until_shipped(deployment.gateway)

    deployment.flightdeck.stop()
    deployment.postgres.restore(backup)
    deployment.start_flightdeck()
    stage.admin.post("restored")


def edit_resources(stage: Stage) -> None:
    admin = stage.admin
    resources: list[tuple[str, dict[str, object], dict[str, object]]] = [
        ("mcp-servers", dict(CRM), {"headers": {}}),
        ("agents", dict(BILLING), {"headers": {"X-Region": "eu"}}),
        ("providers", dict(OPENAI), {"models": ["spare"]}),
        ("webhooks", dict(WEBHOOKS[0]), {"events": ["BUDGET_WARNING"]}),
    ]
    for kind, example, change in resources:
        spare = example | {"id": "spare"}
        admin.post(f"workspaces/enabled-again/{kind}", spare)
        admin.send("PUT", f"workspaces/enabled-again/{kind}/spare", spare | change)
        admin.send("DELETE", f"workspaces/enabled-again/{kind}/spare")

    admin.send("PUT", "workspaces/acme/keys/expiring", {"expires-at": in_a_week(stage)})
    admin.send("PUT", "workspaces/acme/keys/rotated", {"secret": key("acme", "rotated")})
    stage.held["generated key"] = admin.post("workspaces/acme/keys", {"name": "generated"})["secret"]
    admin.post("workspaces/acme/webhooks/ops/test")


def add_people(stage: Stage) -> None:
    admin = stage.admin
    for role in PLATFORM_ROLES + WORKSPACE_ROLES:
        workspace = "acme" if role in WORKSPACE_ROLES else None
        token = admin.post("tokens", {"name": role, "role": role, "workspaceId": workspace})
        stage.held[f"{role} token"] = token["token"]

    expiring = {"name": "expiring", "role": "viewer", "workspaceId": "acme", "expiresAt": in_a_week(stage)}
    stage.held["expiring token"] = admin.post("tokens", expiring)["token"]
    reviewer = {"name": "reviewer@example.com", "role": "reviewer", "workspaceId": "acme"}
    stage.held["user token"] = admin.post("users", reviewer)["token"]
    for kind in ("tokens", "users"):
        former = admin.post(kind, {"name": "former@example.com", "role": "owner"})
        admin.send("DELETE", f"{kind}/{former['id']}")
        stage.held["deleted token"] = former["token"]

    stage.held["user cookie"] = Browser.sign_in(admin.url, stage.held["user token"]).cookie
    stage.held["owner cookie"] = Browser.sign_in(admin.url, admin.token).cookie

    # A workspace role's URLs are confined to public addresses. Nothing is ever sent to these two.
    confined = Admin(admin.url, stage.held["admin token"])
    confined.post("workspaces/acme/agents", {"id": "confined", "url": CONFINED_URL})
    hook = {"id": "confined", "format": "slack", "url": CONFINED_URL, "events": ["WORKSPACE_DELETED"]}
    confined.post("workspaces/acme/webhooks", hook)


def stop_sessions(stage: Stage) -> None:
    session = stage.agent.in_session("killed-for-good")
    expect(session.tool(), "ok")
    approval_id(session.tool("payment_refund"))
    wait_until_shipped(stage.deployment.gateway)
    stage.kill("killed-for-good", ttlSeconds=0, reason="Refund loop")
    for _ in range(2):
        assert session.call_every_plane() == KILLED

    stage.kill("killed-for-a-day")
    stage.kill("revived")
    stage.admin.post("sessions/revived/revive?workspace_id=acme&wait=true", {"reason": "False alarm"})
    stage.kill("killed-again")
    stage.admin.post("sessions/killed-again/revive?workspace_id=acme&wait=true")
    stage.kill("killed-again", ttlSeconds=0)


def stop_keys_and_workspaces(stage: Stage) -> None:
    """The first two also void an approval."""
    revoked = stage.agent.with_key(key("acme", "revoked"))
    approval_id(revoked.tool("payment_refund"))
    stage.admin.send("DELETE", "workspaces/acme/keys/revoked")
    expect(revoked.tool(), "invalid_api_key")

    disabled = stage.agent_of("disabled", "held")
    approval_id(disabled.tool("payment_refund"))
    stage.admin.post("workspaces/disabled/disable")
    expect(disabled.tool(), "mcp_workspace_disabled")

    stage.admin.post("workspaces/enabled-again/disable")
    stage.admin.post("workspaces/enabled-again/enable")
    expect(stage.agent_of("deleted", "orphan").tool(), "ok")
    stage.admin.send("DELETE", "workspaces/deleted")
