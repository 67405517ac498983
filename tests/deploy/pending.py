"""What the deployment files use and the binary does not have yet. Delete each use once it does.

A test that needs one is reported as xfailed, with the reason, and runs as soon as the binary has it.
"""

from functools import cache

import pytest

from .machine import ARRESTOR, attempt, run


@cache
def has_command(command: str) -> bool:
    return attempt(ARRESTOR, command, "--help").returncode == 0


def needs_command(command: str) -> None:
    if not has_command(command):
        pytest.xfail(f"the binary has no `{command}` yet")


def needs_flag(command: str, flag: str) -> None:
    if flag not in run(ARRESTOR, command, "--help"):
        pytest.xfail(f"`{command}` has no {flag} yet")


def allow_missing_metrics(missing: set[str]) -> None:
    awaited = {
        "arrestor_call_duration_seconds_bucket",
        "arrestor_cluster_healthy",
        "arrestor_governance_duration_seconds_bucket",
        "arrestor_held_calls",
        "arrestor_model_cost_usd_total",
        "arrestor_revocation_list_age_seconds",
        "arrestor_spool_bytes",
        "arrestor_spool_capacity_bytes",
    }
    if missing == awaited:
        pytest.xfail(f"the gateway has no {', '.join(sorted(missing))} yet")
