"""Processes with the arguments, variables and files of docker-compose.yml."""

from collections.abc import Callable, Iterator
from typing import Any

import pytest

from . import queries
from .compose import Project, services
from .fleet import Fleet
from .machine import Machine, answers, http, new_machine, variables


@pytest.fixture(scope="module")
def project() -> Iterator[Project]:
    """The shell names a proxy that is down, which nothing in the project may need."""
    with new_machine() as machine:
        proxy = f"http://{machine.address(3128)}:3128"
        yield Project(machine, "monitoring", {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy})


@pytest.fixture(scope="module")
def fleet(project: Project) -> Fleet:
    fleet = project.up()
    fleet.wait_for_raft()
    return fleet


def test_a_kill_is_enforced_behind_the_balancer(project: Project, fleet: Fleet) -> None:
    fleet.assert_kill_is_enforced()
    assert all(fleet.is_killed(project.url("balancer")) for _ in fleet.gateways)


def test_the_demos_answer_and_a_loop_over_all_gateways_is_stopped(project: Project, fleet: Fleet) -> None:
    balancer = project.url("balancer")
    for answer in fleet.call(balancer, "tour"), fleet.chat(balancer, "tour"), fleet.hop(balancer, "tour"):
        assert answer.status_code == 200, answer.text
        assert "error" not in answer.json()
    fleet.assert_shared_history()


@pytest.mark.usefixtures("fleet")
def test_prometheus_scrapes_every_server_and_runs_every_query(project: Project) -> None:
    def ask(path: str, **parameters: str) -> Any:
        answer = http.get(f"{project.url('prometheus')}/api/v1/{path}", params=parameters)
        assert answer.is_success, answer.text
        return answer.json()["data"]

    project.machine.wait_for("Prometheus", lambda: answers(f"{project.url('prometheus')}/-/ready"))
    project.machine.wait_for("four scrapes", lambda: len(ask("query", query="up == 1")["result"]) == 4)
    assert {rule["name"] for group in ask("rules")["groups"] for rule in group["rules"]} == set(
        queries.alerts()
    )
    counts = [ask("query", query=query)["result"] for query in queries.panels()]
    assert [count[0]["value"][1] for count in counts[:2]] == ["3", "1"]
    # These two would fire at once if the jobs had other names.
    for alert in "ArrestorNoGateway", "ArrestorNoFlightdeck":
        assert ask("query", query=queries.alerts()[alert])["result"] == []


def test_the_redis_profile(machine: Machine) -> None:
    project = Project(machine, "redis")
    fleet = project.up()
    assert "leader" not in fleet.roles()
    fleet.assert_kill_is_enforced()
    machine.stop("gateway-1")
    assert all(fleet.is_killed(project.url("balancer")) for _ in fleet.gateways)
    machine.start(project.container("gateway-1"))
    machine.wait_for("the gateway", lambda: answers(f"{fleet.gateways[0]}/readyz"))
    fleet.assert_shared_history()


def test_secrets_are_generated_once_and_gateways_get_only_their_own(machine: Machine) -> None:
    project = Project(machine)

    def generate() -> dict[str, str]:
        assert machine.complete(project.container("secrets")) == ""
        return {str(file): file.read_text() for file in project.volume("").glob("*/*")}

    assert generate() == generate()
    [file] = project.volume("gateway-secrets").iterdir()
    own = {"ARRESTOR_VERIFY_KEY", "ARRESTOR_FLEET_TOKEN", "ARRESTOR_METRICS_TOKEN", "REDIS_PASSWORD"}
    assert variables(file.read_text()).keys() == own


def test_the_gateway_url_is_where_the_balancer_is_published() -> None:
    resolved = services("")
    [port] = resolved["balancer"]["ports"]
    url = resolved["flightdeck"]["environment"]["ARRESTOR_GATEWAY_URL"]
    assert url == f"http://{port['host_ip']}:{port['published']}"


@pytest.mark.parametrize("spell", [str.upper, str.lower], ids=["upper case", "lower case"])
def test_the_servers_get_the_shells_proxy(spell: Callable[[str], str]) -> None:
    proxies = {spell("http_proxy"): "http://plain:3128", spell("https_proxy"): "http://me:p%40ss@secure:3128"}
    resolved = services("", {**proxies, spell("no_proxy"): ".corp.example.com"})
    for name in "flightdeck", "gateway-1", "gateway-2", "gateway-3":
        environment = resolved[name]["environment"]
        assert proxies.items() <= environment.items()
        assert environment["NO_PROXY"] == "demo,.corp.example.com"


def test_ports_are_published_on_loopback_only() -> None:
    ports = [port for service in services("redis,monitoring").values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
