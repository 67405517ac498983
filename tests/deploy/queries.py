"""The PromQL of the alert rules and the dashboard."""

import json
import re

import yaml

from .kubernetes import CHART

RULES = CHART / "files/alerts.yaml"


def alerts() -> dict[str, str]:
    groups = yaml.safe_load(RULES.read_text())["groups"]
    return {rule["alert"]: rule["expr"] for group in groups for rule in group["rules"]}


def panels() -> list[str]:
    """With the values that Grafana would give its variables."""
    text = (CHART / "files/dashboard.json").read_text().replace("$namespace", ".*")
    dashboard = json.loads(re.sub(r"\$__(rate_interval|range)", "5m", text))
    return [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]


def metrics(query: str) -> set[str]:
    bare = re.sub(r"\{[^}]*\}|\[[^]]*\]|\bby \([^)]*\)", " ", query)
    return set(re.findall(r"\b[a-z]\w*\b(?!\s*\()", bare)) - {"and", "offset", "or", "unless"}


def labels(query: str) -> set[str]:
    grouped = re.findall(r"\w+", " ".join(re.findall(r"\bby \(([^)]*)\)", query)))
    return {*grouped, *re.findall(r'(\w+)[=!]~?"', query)}
