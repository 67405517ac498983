"""A build's public names, one to a line, such as `flag gateway --listen`.

Each comes from the running build where that can tell it, and otherwise from its source.
"""

from pathlib import Path

from deploy.machine import http

from ..scenario.stage import Stage
from . import commands, errors, events, manual, metrics, openapi, protobuf, routes, spellings


def of_running_servers(stage: Stage) -> set[str]:
    """For a stage on which the scenario has been played."""
    deployment = stage.deployment
    return {
        *openapi.names(http.get(f"{deployment.flightdeck.url}/openapi.json").json()),
        *routes.names(stage),
        *spellings.names(stage),
        *errors.of_admin_api(stage.admin, stage.held["viewer token"]),
        *errors.of_gateway(stage.agent.answers),
        *metrics.names("gateway", http.get(f"{deployment.gateway.url}/metrics").text),
        *metrics.names("flightdeck", http.get(f"{deployment.flightdeck.url}/metrics").text),
    }


def of_events(stage: Stage) -> set[str]:
    """For a stage on which the scenario has ended with its outage."""
    return {*events.of_audit(stage), *events.of_webhooks(stage.upstream)}


def of_files(binary: Path, source: Path) -> set[str]:
    """`source` is the checkout that the binary was built from."""
    names = {*commands.names(binary), *manual.error_codes(source)}
    for file in source.glob("proto/**/*.proto"):
        names.update(protobuf.names(file.read_text()))
    return names


def documented_but_unmet(source: Path, names: set[str]) -> list[str]:
    """The settings and event types of the manual that the scenario has left out."""
    return sorted({*manual.settings(source), *manual.event_types(source)} - names)


def lost(released: str, present: set[str]) -> list[str]:
    """`released` is the text of a recording's `names.txt`."""
    return [name for name in released.splitlines() if name not in present]
