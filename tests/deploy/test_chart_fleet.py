"""Processes with the arguments, variables and files of an installed release."""

import secrets
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from .fleet import PATIENT_SETTINGS, Fleet, bearer
from .kubernetes import CHART, Node, Release
from .machine import ARRESTOR, Machine, http, listens, run, variables


def deploy(machine: Machine, release: Release, values: dict[str, Any]) -> tuple[Node, Fleet]:
    """The example bridge is the fleet's upstream, with a server that needs no download."""
    url = machine.start_postgres(machine.address(5432), "arrestor", secrets.token_hex())
    release.create_secret("arrestor-database", {"url": url})
    python = machine.install(Path(sys.executable), "python")
    script = machine.install(Path(__file__).with_name("stdio_server.py"), "stdio_server.py")
    bridges = {"files": {"command": [python, script]}}
    values = {"config": PATIENT_SETTINGS, "bridges": bridges, **values}
    release.helm("install", "-f", CHART / "ci/bridge-values.yaml", values=values)
    node = Node(machine, release)
    node.start(node.of("redis"))
    node.start([pod for pod in node.pods if pod not in node.of("redis")])

    keys = release.secret(values.get("keys", {}).get("existingSecret", "arrestor-keys"))
    flightdeck, gateways = node.of("flightdeck")[-1].url, [pod.url for pod in node.of("gateway")]
    fleet = Fleet(machine, flightdeck, gateways, keys["ARRESTOR_OWNER_TOKEN"], secrets.token_hex(), "files")
    machine.wait_for("every gateway", lambda: len(fleet.roles()) == len(gateways))
    [bridge] = node.of("bridge-files")
    server = {"id": "files", "url": f"{bridge.url}/mcp", "headers": bearer(keys["BRIDGE_TOKEN_FILES"])}
    fleet.apply({"id": "acme", "keys": [{"name": "agent", "secret": fleet.key}], "mcp-servers": [server]})
    return node, fleet


def test_the_default_release_forms_a_fleet_and_keeps_a_kill_across_an_upgrade(
    machine: Machine, release: Release
) -> None:
    node, fleet = deploy(machine, release, {})
    fleet.wait_for_raft()
    fleet.assert_shared_history()
    fleet.assert_kill_is_enforced()

    token = release.secret("arrestor-keys")["ARRESTOR_METRICS_TOKEN"]
    for pod in node.of("flightdeck") + node.of("gateway"):
        assert pod.passes("startupProbe")
        assert http.get(f"{pod.url}/metrics").status_code == 401
        assert http.get(f"{pod.url}/metrics", headers=bearer(token)).status_code == 200

    # With Flightdeck gone, a gateway has only its volume, which is sealed under the fleet token.
    release.helm("upgrade", "--reuse-values", "--set=image.tag=next")
    gateway = node.of("gateway")[0]
    for pod in [*node.of("flightdeck"), gateway]:
        machine.stop(pod.name)
    node.start([gateway])
    assert fleet.is_killed(gateway.url)
    node.start(node.of("flightdeck"))
    fleet.admin("POST", "sessions/doomed/revive")
    machine.wait_for("the revival", lambda: fleet.call(gateway.url, "doomed").status_code == 200)


def test_keys_and_certificates_of_your_own(machine: Machine, release: Release) -> None:
    # A first install is only a source of certificates with the right names.
    release.helm("install")
    for component in "flightdeck", "gateway":
        release.create_secret(f"my-{component}", release.secret(f"arrestor-{component}-tls"))
    authority = {"metadata": {"name": "mine"}, "data": {"ca.crt": release.secret("my-gateway")["ca.crt"]}}
    release.cluster.request("POST", f"{release.path}/configmaps", authority)
    release.helm("uninstall")
    keys = variables(run(ARRESTOR, "keygen"))
    release.create_secret("my-keys", {**keys, "BRIDGE_TOKEN_FILES": secrets.token_hex()})

    tls = {"mode": "existing", "flightdeckSecret": "my-flightdeck", "gatewaySecret": "my-gateway"}
    values = {"keys": {"existingSecret": "my-keys"}, "tls": tls, "trustConfigMap": "mine"}
    _, fleet = deploy(machine, release, values)
    fleet.wait_for_raft()
    fleet.assert_kill_is_enforced()


def test_plain_text_for_a_mesh_and_a_proxy_for_what_is_outside(machine: Machine, release: Release) -> None:
    # Nothing listens there, so whatever is sent to the proxy fails.
    proxy = f"{machine.address(3128)}:3128"
    release.create_secret("my-proxy", {"url": f"http://arrestor:p%40ss@{proxy}"})
    _, fleet = deploy(machine, release, {"tls": {"mode": "mesh"}, "proxy": {"secretName": "my-proxy"}})
    fleet.wait_for_raft()
    fleet.assert_kill_is_enforced()

    demo = machine.address(9000)
    hosts = {"inside": "crm.sales.svc", "outside": "crm.example.test"}
    machine.name(demo, *hosts.values())
    machine.spawn("demo", ARRESTOR, "demo", f"--listen={demo}:9000")
    machine.wait_for("the demo", lambda: listens(demo, 9000))
    servers = [{"id": name, "url": f"http://{host}:9000/mcp"} for name, host in hosts.items()]
    fleet.apply({"id": "acme", "mcp-servers": servers})
    inside, outside = (replace(fleet, server=name).call(fleet.gateways[0], name) for name in hosts)
    assert inside.status_code == 200, inside.text
    assert outside.status_code == 502
    assert "proxy" in outside.text


def test_the_charts_own_redis(machine: Machine, release: Release) -> None:
    _, fleet = deploy(machine, release, {"redis": {"enabled": True}})
    fleet.assert_kill_is_enforced()
    fleet.assert_shared_history()
