"""The alert rules and the dashboard, against the metrics of servers that have done a little of everything."""

import re
import secrets
from collections.abc import Iterator
from pathlib import Path

import pytest
import yaml

from . import queries
from .fleet import Fleet
from .machine import ARRESTOR, PROMTOOL, answers, http, new_machine, run, variables


def has_counted(url: str, family: str) -> bool:
    samples = (line for line in http.get(url).text.splitlines() if not line.startswith("#"))
    return any(family in sample and float(sample.split()[-1]) > 0 for sample in samples)


@pytest.fixture(scope="module")
def scrapes() -> Iterator[list[str]]:
    """Each metric is given its cause, so that its real labels are checked too."""
    with new_machine() as machine:
        address, replica = machine.address(5432, 8080, 8081, 8090, 8091), machine.address(8080, 8090, 8443)
        env = variables(run(ARRESTOR, "keygen"))
        env["ARRESTOR_DATABASE_URL"] = machine.start_postgres(address, "arrestor", secrets.token_hex())
        listeners = [f"--listen={address}:8080", f"--flightdeck-listen={address}:8090"]
        machine.spawn("dev", ARRESTOR, "dev", "--gateways=2", *listeners, env=env)
        gateway, flightdeck = f"http://{address}:8080", f"http://{address}:8090"
        fleet = Fleet(machine, flightdeck, [gateway], env["ARRESTOR_OWNER_TOKEN"], secrets.token_hex())
        machine.wait_for("dev", lambda: answers(f"{gateway}/readyz") and answers(f"{flightdeck}/readyz"))
        machine.wait_for("the demo workspace", lambda: fleet.admin("GET", "workspaces")["items"])

        hook = {"id": "closed", "format": "slack", "url": f"http://{address}:8091/", "events": ["*KILLED"]}
        keys = [{"name": "test", "secret": fleet.key}]
        fleet.apply({"id": "demo", "keys": keys, "settings": {"pii.action": "log"}, "webhooks": [hook]})
        fleet.call(gateway, "personal", "ada@example.com")
        fleet.chat(gateway, "chat")
        machine.wait_for("a loop of calls", lambda: fleet.call(gateway, "calls").status_code == 429)
        machine.wait_for("a loop of hops", lambda: fleet.hop(gateway, "hops").status_code == 429)
        fleet.apply({"id": "demo", "settings": {"agentic.loop-detection.mode": "observe"}})
        for _ in range(10):
            fleet.call(gateway, "observed")
        fleet.admin("POST", "sessions/doomed/kill?wait=true")
        assert fleet.is_killed(gateway)
        machine.wait_for("the webhook", lambda: has_counted(f"{flightdeck}/metrics", "webhook_attempts"))

        # A gateway with the wrong verify key refuses every list.
        listeners = [f"--listen={replica}:8090", f"--internal-listen={replica}:8443"]
        machine.spawn("replica", ARRESTOR, "flightdeck", *listeners, env=env)
        env["ARRESTOR_VERIFY_KEY"] = variables(run(ARRESTOR, "keygen"))["ARRESTOR_VERIFY_KEY"]
        flags = [f"--listen={replica}:8080", f"--flightdeck=http://{replica}:8443"]
        machine.spawn("mistrustful", ARRESTOR, "gateway", *flags, env=env)
        urls = [f"{url}/metrics" for url in (gateway, flightdeck, f"http://{replica}:8080")]
        machine.wait_for("a refusal", lambda: answers(urls[2]) and has_counted(urls[2], "lists_refused"))
        yield [http.get(url).text for url in urls]


def test_promtool_accepts_the_metrics(scrapes: list[str]) -> None:
    for scrape in scrapes:
        run(PROMTOOL, "check", "metrics", stdin=scrape)


def test_every_metric_and_label_in_a_query_exists(scrapes: list[str]) -> None:
    live: dict[str, set[str]] = {"up": set()}
    for name, labels in re.findall(r"^(\w+)(\{.*\})? ", "".join(scrapes), re.M):
        live.setdefault(name, set()).update(re.findall(r'(\w+)="', labels))
    missing = set()
    for query in [*queries.alerts().values(), *queries.panels()]:
        metrics = queries.metrics(query)
        assert metrics, query
        missing |= metrics - live.keys()
        for metric in metrics & live.keys():
            assert queries.labels(query) - {"instance", "job", "namespace"} <= live[metric], query
    assert missing == set()


def test_promtool_accepts_the_rules() -> None:
    run(PROMTOOL, "check", "rules", "--lint-fatal", queries.RULES)


GATEWAY_UP, FLIGHTDECK_UP = 'up{job="arrestor-gateway",instance="a"}', 'up{job="arrestor-flightdeck"}'
REFUSED = 'arrestor_revocation_lists_refused_total{reason="untrusted"}'
UNKNOWN = 'arrestor_calls_total{plane="mcp",outcome="unknown"}'
WEBHOOKS_FAILED = 'arrestor_webhook_attempts_total{format="slack",outcome="failed"}'
FAST = 'arrestor_governance_duration_seconds_bucket{le="0.01"}'

# Forty minutes of each series, in promtool's notation.
HEALTHY = {
    "arrestor_projection_lag_seconds": "0x40",
    GATEWAY_UP: "1x40",
    'up{job="arrestor-gateway",instance="b"}': "1x40",
    FLIGHTDECK_UP: "1x40",
    "arrestor_revocation_list_age_seconds": "5x40",
    REFUSED: "1x40",
    "arrestor_configurations_refused_total": "0x40",
    "arrestor_clock_skew_seconds": "0.1x40",
    "arrestor_spool_bytes": "1x40",
    "arrestor_spool_capacity_bytes": "100x40",
    "arrestor_cluster_healthy": "1x40",
    "dvara_loop_detector_fallback_total": "3x40",
    FAST: "0+100x40",
    'arrestor_governance_duration_seconds_bucket{le="1"}': "0+100x40",
    'arrestor_governance_duration_seconds_bucket{le="+Inf"}': "0+100x40",
    'arrestor_calls_total{plane="mcp",outcome="success"}': "0+100x40",
    UNKNOWN: "0+1x40",
    "mcp_approval_timeout_total": "0x40",
    WEBHOOKS_FAILED: "1x40",
}
TROUBLES: list[tuple[dict[str, str], list[str]]] = [
    ({"arrestor_projection_lag_seconds": "0+60x40"}, ["ListsBehind"]),
    ({}, []),
    ({GATEWAY_UP: "0x40"}, ["GatewayDown"]),
    ({GATEWAY_UP: "_x40", 'up{job="arrestor-gateway",instance="b"}': "_x40"}, ["NoGateway"]),
    ({FLIGHTDECK_UP: "0x40"}, ["NoFlightdeck"]),
    ({"arrestor_revocation_list_age_seconds": "0+60x40"}, ["RevocationListOld"]),
    ({REFUSED: "_x35 1x5"}, ["RevocationListRefused"]),
    ({REFUSED: "1+1x40"}, ["RevocationListRefused"]),
    ({"arrestor_configurations_refused_total": "0x35 1x5"}, ["ConfigurationRefused"]),
    ({"arrestor_clock_skew_seconds": "20x40"}, ["ClockSkewed"]),
    ({"arrestor_clock_skew_seconds": "-20x40"}, ["ClockSkewed"]),
    ({"arrestor_spool_bytes": "30x40"}, ["SpoolFilling"]),
    ({"arrestor_spool_bytes": "80x40"}, ["SpoolFilling", "SpoolAlmostFull"]),
    ({"arrestor_cluster_healthy": "0x40"}, ["ClusterUnhealthy"]),
    ({"dvara_loop_detector_fallback_total": "0+1x40"}, ["LoopChecksFallingBack"]),
    ({FAST: "0+90x40"}, ["GovernanceSlow"]),
    ({UNKNOWN: "0+10x40"}, ["CallsFailing"]),
    ({"mcp_approval_timeout_total": "0x35 1x5"}, ["ApprovalsTimingOut"]),
    ({WEBHOOKS_FAILED: "0+1x40"}, ["WebhooksFailing"]),
]


def test_each_alert_fires_for_its_trouble_alone(tmp_path: Path) -> None:
    assert {f"Arrestor{alert}" for _, alerts in TROUBLES for alert in alerts} == set(queries.alerts())
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": name, "values": values} for name, values in (HEALTHY | changes).items()
            ],
            "promql_expr_test": [
                {
                    "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "40m",
                    "exp_samples": [
                        {"labels": f'{{alertname="Arrestor{one}"}}', "value": 1} for one in alerts
                    ],
                }
            ],
        }
        for changes, alerts in TROUBLES
    ]
    file = tmp_path / "tests.yaml"
    file.write_text(yaml.safe_dump({"rule_files": [str(queries.RULES)], "tests": tests}))
    run(PROMTOOL, "test", "rules", file)
