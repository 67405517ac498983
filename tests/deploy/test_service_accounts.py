"""Agents that call with the tokens of their Kubernetes service accounts, and hold no key."""

import secrets
from collections.abc import Iterator
from dataclasses import replace

import httpx
import pytest

from .fleet import Fleet
from .kubernetes import Cluster
from .machine import ARRESTOR, answers, new_machine, run, variables

AUDIENCE = "https://gateway.example.com"
ACCOUNT = "agent"
TRUSTED_NAMESPACE = "billing"
OTHER_NAMESPACE = "marketing"


def publish_signing_keys(cluster: Cluster) -> None:
    """By default only service accounts may read the issuer's keys, and a gateway asks without credentials."""
    binding = {
        "metadata": {"name": "public-issuer-discovery"},
        "roleRef": {"kind": "ClusterRole", "name": "system:service-account-issuer-discovery"},
        "subjects": [{"kind": "Group", "name": "system:unauthenticated"}],
    }
    cluster.request("POST", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", binding)


def create_account(cluster: Cluster, namespace: str) -> None:
    cluster.request("POST", "/api/v1/namespaces", {"metadata": {"name": namespace}})
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts"
    cluster.request("POST", path, {"metadata": {"name": ACCOUNT}})


def request_token(cluster: Cluster, namespace: str, audience: str) -> str:
    """The request that a kubelet makes for a projected volume, but bound to no pod."""
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{ACCOUNT}/token"
    answer = cluster.request("POST", path, {"spec": {"audiences": [audience]}})
    return str(answer["status"]["token"])


@pytest.fixture(scope="module")
def fleet(cluster: Cluster) -> Iterator[Fleet]:
    """The demo workspace of `arrestor dev`, with the API server as an issuer."""
    publish_signing_keys(cluster)
    create_account(cluster, TRUSTED_NAMESPACE)
    create_account(cluster, OTHER_NAMESPACE)
    with new_machine() as machine:
        address = machine.address(5432, 8080, 8090)
        env = variables(run(ARRESTOR, "keygen"))
        env["ARRESTOR_DATABASE_URL"] = machine.start_postgres(address, "arrestor", secrets.token_hex())
        listeners = [f"--listen={address}:8080", f"--flightdeck-listen={address}:8090"]
        machine.spawn("dev", ARRESTOR, "dev", f"--upstream-ca={cluster.authority}", *listeners, env=env)
        gateway, flightdeck = f"http://{address}:8080", f"http://{address}:8090"
        fleet = Fleet(machine, flightdeck, [gateway], env["ARRESTOR_OWNER_TOKEN"], key="")
        machine.wait_for("dev", lambda: answers(f"{gateway}/readyz") and answers(f"{flightdeck}/readyz"))
        machine.wait_for("the demo workspace", lambda: fleet.admin("GET", "workspaces")["items"])

        issuer = {
            "id": "cluster",
            "issuer": cluster.url,
            "audience": AUDIENCE,
            "require": {"kubernetes.io": {"namespace": TRUSTED_NAMESPACE}},
        }
        fleet.apply({"id": "demo", "issuers": [issuer]})
        yield fleet


def call_with(fleet: Fleet, token: str, session: str) -> httpx.Response:
    return replace(fleet, key=token).call(fleet.gateways[0], session)


def test_a_service_account_calls_a_tool_under_its_own_name(cluster: Cluster, fleet: Fleet) -> None:
    answer = call_with(fleet, request_token(cluster, TRUSTED_NAMESPACE, AUDIENCE), "trusted")
    assert answer.status_code == 200, answer.text
    assert "INV-1042" in answer.text

    def recorded_callers() -> list[str]:
        calls = fleet.admin("GET", "mcp/tool-calls?session_id=trusted")["items"]
        return [call["keyName"] for call in calls]

    fleet.machine.wait_for("the call's record", recorded_callers)
    assert recorded_callers() == [f"cluster:system:serviceaccount:{TRUSTED_NAMESPACE}:{ACCOUNT}"]


@pytest.mark.parametrize(
    ("namespace", "audience", "reason"),
    [
        (OTHER_NAMESPACE, AUDIENCE, "kubernetes.io"),
        (TRUSTED_NAMESPACE, "https://vault.example.com", "audience"),
    ],
    ids=["another namespace", "another audience"],
)
def test_a_token_that_does_not_fit_is_refused_with_the_reason(
    cluster: Cluster, fleet: Fleet, namespace: str, audience: str, reason: str
) -> None:
    answer = call_with(fleet, request_token(cluster, namespace, audience), "refused")
    assert answer.status_code == 401, answer.text
    error = answer.json()["error"]
    assert error["code"] == "invalid_api_key"
    assert reason in error["message"]
