"""Helm against a real API server."""

import base64
import json
from pathlib import Path

import pytest
import yaml
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from .kubernetes import CHART, EXAMPLES, Release, port_number, selects
from .machine import ARRESTOR, run, variables

GENERATED = ("arrestor-keys", "arrestor-flightdeck-tls", "arrestor-gateway-tls")
BRIDGE = CHART / "ci/bridge-values.yaml"
INGRESS = {"enabled": True, "host": "agents.example.com"}

each_example = pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)


def generated(release: Release) -> dict[str, dict[str, str]]:
    return {name: release.secret(name) for name in GENERATED}


@each_example
def test_an_example_lints_installs_and_has_restricted_pods(release: Release, example: Path) -> None:
    lint = release.cluster.helm("lint", "--strict", CHART, "-f", example)
    assert lint.returncode == 0, lint.stdout
    installed = release.attempt("install", "-f", example)
    assert (installed.returncode, installed.stderr) == (0, "")

    pods = release.pods()
    for pod in pods:
        release.cluster.request("POST", f"{release.path}/pods?dryRun=All&fieldValidation=Strict", pod)
    for service in release.objects("Service"):
        [port] = service["spec"]["ports"]
        selected = [pod for pod in pods if selects(service["spec"]["selector"], pod)]
        assert {port_number(pod, port.get("targetPort", port["port"])) for pod in selected} == {port["port"]}
    policies = [policy["spec"] for policy in release.objects("NetworkPolicy")]
    for pod in pods:
        [policy] = [policy for policy in policies if selects(policy["podSelector"]["matchLabels"], pod)]
        for rule in policy["ingress"]:
            if port_number(pod, rule["ports"][0]["port"]) not in (8080, 8090):
                [peer] = rule["from"]
                assert peer["podSelector"]["matchLabels"]["app.kubernetes.io/component"] == "gateway"


@each_example
def test_the_binary_reads_every_variable_of_an_example(release: Release, example: Path) -> None:
    rendered = release.helm("template", "-f", example)
    owners = [one for one in yaml.safe_load_all(rendered) if one["kind"] in ("Deployment", "StatefulSet")]
    for owner in owners:
        [container] = owner["spec"]["template"]["spec"]["containers"]
        names = {one["name"] for one in container["env"] if one["name"].startswith("ARRESTOR_")}
        # The log's variables have no flags.
        for name in names - {"ARRESTOR_LOG", "ARRESTOR_LOG_FORMAT"}:
            assert f"[env: {name}" in run(ARRESTOR, container["name"], "--help")


def test_the_keys_are_like_those_of_keygen_and_differ_between_installs(release: Release) -> None:
    other = Release(release.cluster)
    for one in release, other:
        one.helm("install")
        keys = one.secret("arrestor-keys")
        assert keys.keys() >= variables(run(ARRESTOR, "keygen")).keys()
        public = Ed25519PrivateKey.from_private_bytes(
            base64.b64decode(keys["ARRESTOR_SIGNING_KEY"])
        ).public_key()
        assert base64.b64decode(keys["ARRESTOR_VERIFY_KEY"]) == public.public_bytes_raw()
    assert not release.secret("arrestor-keys").items() & other.secret("arrestor-keys").items()


def test_upgrades_and_a_reinstall_keep_the_secrets(release: Release) -> None:
    release.helm("install")
    first = generated(release)
    release.helm("upgrade", "--set=image.tag=next,gateway.replicas=5")
    assert generated(release) == first
    assert len(release.pods()) == 7

    release.helm("upgrade", "-f", BRIDGE)
    second = generated(release)
    assert len(second["arrestor-keys"].pop("BRIDGE_TOKEN_FILES")) >= 24
    assert second == first

    keys = release.secret("arrestor-keys")
    release.helm("uninstall")
    release.helm("install")
    assert release.secret("arrestor-keys") == keys


def test_an_upgrade_keeps_a_key_that_is_being_rotated(release: Release) -> None:
    release.helm("install")
    tokens = f"{release.secret('arrestor-keys')['ARRESTOR_FLEET_TOKEN']},{'n' * 24}"
    release.cluster.api.patch(
        f"{release.path}/secrets/arrestor-keys",
        headers={"Content-Type": "application/merge-patch+json"},
        json={"stringData": {"ARRESTOR_FLEET_TOKEN": tokens}},
    ).raise_for_status()
    release.helm("upgrade")
    assert release.secret("arrestor-keys")["ARRESTOR_FLEET_TOKEN"] == tokens


def test_an_upgrade_replaces_lost_certificates_but_not_lost_keys(release: Release) -> None:
    release.helm("install")
    before = generated(release)
    release.cluster.request("DELETE", f"{release.path}/secrets/arrestor-gateway-tls")
    release.helm("upgrade")
    [authority] = {release.secret(name)["ca.crt"] for name in GENERATED[1:]}
    assert authority != before["arrestor-gateway-tls"]["ca.crt"]

    release.cluster.request("DELETE", f"{release.path}/secrets/arrestor-keys")
    assert "the Secret arrestor-keys is gone" in release.attempt("upgrade").stderr


def test_with_secrets_of_your_own_the_chart_renders_the_same_each_time(release: Release) -> None:
    first, second = (release.helm("template", "-f", CHART / "ci/own-secrets-values.yaml") for _ in range(2))
    assert first == second
    assert "kind: Secret" not in first


def test_the_caps_reach_the_gateway_as_written(release: Release) -> None:
    # Helm reads a number as a float, and would write this one as 1e+06.
    caps = {"maxBufferedSize": "1GiB", "maxConnections": 1_000_000}
    rendered = release.helm("template", values={"gateway": caps})
    [gateway] = [one for one in yaml.safe_load_all(rendered) if one["kind"] == "StatefulSet"]
    [container] = gateway["spec"]["template"]["spec"]["containers"]
    assert {"name": "ARRESTOR_MAX_BUFFERED_SIZE", "value": "1GiB"} in container["env"]
    assert {"name": "ARRESTOR_MAX_CONNECTIONS", "value": "1000000"} in container["env"]


@pytest.mark.parametrize(
    ("gateway", "expected"),
    [
        ({"service": {"port": 80}}, "http://arrestor-gateway.{namespace}.svc:80"),
        ({"ingress": INGRESS}, "http://agents.example.com"),
        ({"ingress": {**INGRESS, "tlsSecret": "agents"}}, "https://agents.example.com"),
        ({"ingress": INGRESS, "publicUrl": "https://example.com/agents"}, "https://example.com/agents"),
    ],
)
def test_flightdeck_is_told_the_gateway_url(release: Release, gateway: object, expected: str) -> None:
    rendered = release.helm("template", values={"gateway": gateway})
    [flightdeck] = [one for one in yaml.safe_load_all(rendered) if one["kind"] == "Deployment"]
    [container] = flightdeck["spec"]["template"]["spec"]["containers"]
    url = expected.format(namespace=flightdeck["metadata"]["namespace"])
    assert {"name": "ARRESTOR_GATEWAY_URL", "value": url} in container["env"]


def test_the_longest_names_fit(release: Release) -> None:
    bridges = {"b" * 15: {"image": "server", "command": ["serve"]}}
    release.helm("install", values={"fullnameOverride": "a" * 60, "bridges": bridges})


def test_the_rules_and_the_dashboard_are_shipped_unchanged(release: Release) -> None:
    release.helm("install", "-f", CHART / "ci/production-values.yaml")
    [rules] = release.objects("PrometheusRule")
    assert rules["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert rules["metadata"]["labels"]["release"] == "prometheus"
    shipped = release.cluster.request("GET", f"{release.path}/configmaps/arrestor-dashboard")["data"]
    assert json.loads(shipped["arrestor.json"]) == json.loads((CHART / "files/dashboard.json").read_text())
    services = release.objects("Service")
    for monitor in release.objects("ServiceMonitor"):
        [service] = [one for one in services if selects(monitor["spec"]["selector"]["matchLabels"], one)]
        assert service["spec"]["ports"][0]["name"] == monitor["spec"]["endpoints"][0]["port"]


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("gateway.replica=3", "replica"),
        ("gateway.spoolSize=1Gi", "spoolSize"),
        ("gateway.maxConnections=7", "maxConnections"),
        ("gateway.ingress.enabled=true", "host"),
        ("flightdeck.oidc.issuer=https://login.example.com", "clientId"),
        ("proxy.https=http://me:secret@proxy:3128", "/proxy/https"),
        ("proxy.http=socks5://proxy:1080", "/proxy/http"),
        ("proxy.secretName=mine,proxy.https=http://proxy:3128", "/proxy/https"),
        ("gateway.service.ipFamilyPolicy=IPv6", "ipFamilyPolicy"),
        ("tls.mode=none", "mode"),
        ("tls.mode=existing", "gatewaySecret"),
        ("bridges.files.image=node", "command"),
    ],
)
def test_the_schema_names_a_mistake(release: Release, setting: str, named: str) -> None:
    problem = release.attempt("template", "--set", setting).stderr
    assert "schema" in problem
    assert named in problem
