"""A real Flightdeck with something in each of its lists, which can be put back as it was."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime, timezone
from http.server import ThreadingHTTPServer

from benchmark.processes import require, wait_for
from compatibility.agent import ALLOWED, Agent, approval_id, expect
from compatibility.deployment import GATEWAY, Deployment, new_site, wait_until_ready, wait_until_shipped
from compatibility.postgres import DATABASE
from compatibility.upstream import Reply, Request, Upstream, handler_for
from deploy.fleet import bearer
from deploy.machine import ARRESTOR, http, run

from .confine import confine
from .samples import (
    AUTHS,
    KEY,
    PATH_VALUES,
    PERSON,
    PROTECTED,
    RESOURCES,
    SESSION,
    WHOLE_WORKSPACE,
    WORKSPACE,
)

SNAPSHOT = "filled"


class Stage:
    def __init__(self, deployment: Deployment, mock: str) -> None:
        self._deployment = deployment
        self.admin = deployment.admin
        # The mock answers 200 to anything under this path.
        self.mock_url = f"{mock}/hooks/any"

        deployment.start_flightdeck()
        self._configure(mock)
        self._add_user_with_two_roles()
        http.post(f"{self.admin.url}/sign-in", data={"token": self.admin.token})
        self.reviewer_token: str = self.admin.post("tokens", PERSON | {"name": "reviewer"})["token"]
        self._make_calls()
        self._copy_database(DATABASE, SNAPSHOT)

    def _configure(self, mock: str) -> None:
        workspace = confine(WHOLE_WORKSPACE, self.mock_url)
        workspace["keys"][0]["secret"] = KEY
        for kind, path in ("mcp-servers", "mcp"), ("providers", "openai/v1"), ("agents", "agents/pricing"):
            workspace[kind][0]["url"] = f"{mock}/{path}"
        for kind, auth in AUTHS.items():
            protected = RESOURCES[kind] | {"id": PROTECTED, "auth": auth, "headers": {}}
            protected.pop("api-key", None)
            workspace[kind].append(confine(protected, self.mock_url))
        self.admin.post("config/import", {"workspaces": [workspace]})

    def _add_user_with_two_roles(self) -> None:
        self.admin.post("workspaces", {"id": "second"})
        user = self.admin.post("users", PERSON)
        route = f"{self.admin.url}/v1/admin/users/{user['id']}/roles/second"
        http.put(route, json={"role": "viewer"}, headers=bearer(self.admin.token)).raise_for_status()

    def _make_calls(self) -> None:
        """The gateway runs only for these, so that it never acts on a generated setting."""
        gateway = self._deployment.gateway
        self._deployment.launch_gateway(gateway, GATEWAY, signal.SIGTERM)
        wait_until_ready(gateway)

        agent = Agent(gateway.url, KEY, SESSION)
        require(agent.call_every_plane() == ALLOWED, "a call of the session was refused")
        expect(agent.tool("delete_invoice"), "mcp_policy_denied")
        denied = approval_id(agent.tool("payment_refund", amount=1))
        self.admin.post(f"approvals/{denied}/resolve?action=deny", {"reason": "Too early"})
        pending = approval_id(agent.tool("payment_refund", amount=2))
        expect(agent.in_session("killed").tool(), "ok")
        wait_until_shipped(gateway)
        self.admin.post(f"sessions/killed/kill?workspace_id={WORKSPACE}", {"reason": "A loop"})
        gateway.stop()

        deliveries = f"workspaces/{WORKSPACE}/webhooks/{RESOURCES['webhooks']['id']}/deliveries"
        wait_for("both webhooks", lambda: len(self.admin.items(deliveries, "status=delivered")) == 2)
        self._path_values = PATH_VALUES | {"approvals": pending}

    def reset(self) -> None:
        """Undoes every change, so that an operation that deletes things hides nothing from the next."""
        self._copy_database(SNAPSHOT, DATABASE)

    def _copy_database(self, source: str, target: str) -> None:
        self._deployment.flightdeck.stop()
        drop = f"DROP DATABASE IF EXISTS {target} WITH (FORCE)"
        self._deployment.postgres.sql(f"{drop}; CREATE DATABASE {target} TEMPLATE {source}", "postgres")
        self._deployment.start_flightdeck()

    def real_ids(self, path: str) -> dict[str, str]:
        """Names of things that exist, for the parameters of a path such as /v1/admin/workspaces/{id}."""
        ids: dict[str, str] = {}
        segments: list[str] = []
        for segment in path.removeprefix("/v1/admin/").split("/"):
            if segment.startswith("{"):
                name = segment.strip("{}")
                segment = ids[name] = self._path_values.get(segments[-1]) or self._first_id(
                    "/".join(segments)
                )
            segments.append(segment)
        if segments[-1] in ("connect", "connection"):
            ids["name"] = PROTECTED
        return ids

    def _first_id(self, path: str) -> str:
        items = self.admin.get(path)["items"]
        require(bool(items), f"the list {path} is empty; add to it in tests/api/stage.py")
        return str(items[0]["id"])

    def log(self) -> str:
        """Flightdeck's, since the last reset."""
        return self._deployment.flightdeck.log()


class WithOAuth(Upstream):
    """Also has as much of an authorization server as it takes to begin connecting."""

    def reply(self, request: Request) -> Reply:
        origin = f"http://{request.headers['host']}"
        if request.path == "/.well-known/oauth-authorization-server":
            endpoints = {
                f"{it}_endpoint": f"{origin}/{it}" for it in ("authorization", "token", "registration")
            }
            return Reply(200, {"issuer": origin, "code_challenge_methods_supported": ["S256"], **endpoints})
        if request.path.startswith("/.well-known/oauth-"):
            return Reply(404, None)
        if request.path == "/registration":
            return Reply(201, {"client_id": "registered"})
        return super().reply(request)


def serve_mock(cleanup: ExitStack) -> str:
    """On a port of its own, so that the compatibility tests can run at the same time."""
    server = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler_for(WithOAuth())))
    threading.Thread(target=server.serve_forever, args=[0.05]).start()
    cleanup.callback(server.shutdown)
    return f"http://127.0.0.1:{server.server_port}"


@contextmanager
def new_stage() -> Iterator[Stage]:
    with new_site(ARRESTOR, datetime.now(timezone.utc)) as site:
        mock = serve_mock(site.cleanup)
        yield Stage(Deployment(site, secrets=run(ARRESTOR, "keygen"), config="{}"), mock)
