"""The command line. As a program it only checks its arguments, which tests/upgrade does before it builds."""

import argparse
from dataclasses import dataclass


@dataclass(frozen=True)
class Scenario:
    uses_redis: bool
    gateways_first: bool
    # Whether the fleet stays upgraded until its storage has switched to the new format.
    awaits_new_format: bool = False


SCENARIOS = {
    "raft-flightdecks-first": Scenario(uses_redis=False, gateways_first=False),
    "raft-gateways-first": Scenario(uses_redis=False, gateways_first=True),
    "redis-flightdecks-first": Scenario(uses_redis=True, gateways_first=False),
    "redis-gateways-first": Scenario(uses_redis=True, gateways_first=True),
    "back-from-the-new-format": Scenario(uses_redis=False, gateways_first=True, awaits_new_format=True),
}


def chosen_scenarios() -> dict[str, Scenario]:
    parser = argparse.ArgumentParser(
        prog="tests/upgrade",
        description="Rolls two Flightdecks and three gateways from the release to this tree, and back.",
        epilog="ARRESTOR_RELEASED_BIN and ARRESTOR_BIN name binaries to use in place of the two builds.",
        allow_abbrev=False,
    )
    parser.add_argument("--only", action="append", choices=SCENARIOS, help="run this one; may be repeated")
    names = parser.parse_args().only or SCENARIOS
    return {name: SCENARIOS[name] for name in names}


if __name__ == "__main__":
    chosen_scenarios()
