"""The chart's values for a company's network: its proxy, its sign-on and IPv6."""

import ipaddress

import pytest
import yaml

from .kubernetes import CHART, Object, Release

COMPANY = CHART / "ci/company-values.yaml"
BRIDGE = CHART / "ci/bridge-values.yaml"
SERVERS = ("flightdeck", "gateway")
PROXY = "http://proxy.example.com:3128"


def render(release: Release, *flags: object, values: object = None) -> dict[str, dict[str, Object]]:
    """The variables by their names, for each container by its name."""
    environments = {}
    for found in yaml.safe_load_all(release.helm("template", *flags, values=values)):
        if found["kind"] in ("Deployment", "StatefulSet"):
            [container] = found["spec"]["template"]["spec"]["containers"]
            environments[container["name"]] = {entry.pop("name"): entry for entry in container["env"]}
    return environments


def proxy_variables(environment: dict[str, Object]) -> set[str]:
    return {name for name in environment if name.upper().endswith("_PROXY")}


def from_secret(name: str, key: str) -> Object:
    return {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}


@pytest.mark.parametrize("proxy", [{"noProxy": ["example.com"]}, None], ids=["no URL", "no values"])
def test_without_a_proxy_there_are_no_variables(release: Release, proxy: object) -> None:
    environments = render(release, "-f", BRIDGE, "--set=bridges.files.useProxy=true", values={"proxy": proxy})
    assert [proxy_variables(environment) for environment in environments.values()] == [set()] * 3


def test_a_proxy_for_one_scheme_reaches_the_servers_but_no_bridge(release: Release) -> None:
    environments = render(release, "-f", BRIDGE, values={"proxy": {"https": PROXY}})
    for server in SERVERS:
        assert proxy_variables(environments[server]) == {"HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"}
        assert environments[server]["HTTPS_PROXY"] == {"value": PROXY}
    assert proxy_variables(environments["bridge"]) == set()


def test_the_company_example(release: Release) -> None:
    environments = render(release, "-f", COMPANY)
    assert environments["flightdeck"]["ARRESTOR_OIDC_GROUPS_CLAIM"] == {"value": "groups,roles"}
    cluster = {".svc", ".cluster.local", "kubernetes.default"}
    own = {"arrestor-gateway", "arrestor-bridge-files", f"arrestor-bridge-files.{release.namespace}"}
    given = {".corp.example.com", "10.0.0.0/8"}
    for container in *SERVERS, "bridge":
        environment = environments[container]
        assert environment["HTTP_PROXY"] == environment["HTTPS_PROXY"] == from_secret("company-proxy", "url")
        assert environment["http_proxy"] == {"value": "$(HTTP_PROXY)"}
        assert set(environment["NO_PROXY"]["value"].split(",")) >= cluster | own | given


def test_each_scheme_has_its_own_entry_of_the_secret_or_none(release: Release) -> None:
    proxy = {"secretName": "mine", "httpKey": "", "httpsKey": "secure"}
    gateway = render(release, values={"proxy": proxy})["gateway"]
    assert gateway["HTTPS_PROXY"] == from_secret("mine", "secure")
    assert "HTTP_PROXY" not in gateway


def test_every_listener_takes_both_families(release: Release) -> None:
    addresses = [
        entry["value"]
        for environment in render(release, "-f", BRIDGE).values()
        for name, entry in environment.items()
        if name.endswith("_LISTEN")
    ]
    assert sorted(addresses) == ["[::]:7946", "[::]:8070", "[::]:8080", "[::]:8090", "[::]:8443"]


def test_an_upgrade_gives_the_public_services_both_families(release: Release) -> None:
    def families(component: str) -> list[int]:
        service = release.cluster.request("GET", f"{release.path}/services/arrestor-{component}")
        return [ipaddress.ip_address(address).version for address in service["spec"]["clusterIPs"]]

    release.helm("install")
    assert [families(server) for server in SERVERS] == [[4], [4]]
    release.helm("upgrade", "-f", COMPANY)
    assert [families(server) for server in SERVERS] == [[4, 6], [4, 6]]
