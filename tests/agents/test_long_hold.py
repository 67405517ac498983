"""A reviewer who takes several minutes. The waiting is done in the background: see conftest.py."""

import pytest
from harness.long_hold import SECONDS, LongHolds
from harness.programs import AGENTS, Agent


@pytest.mark.parametrize("long_held", AGENTS)
def test_a_call_runs_once_after_a_long_hold(long_holds: LongHolds, long_held: type[Agent]) -> None:
    ending = long_holds.ending(long_held)

    assert ending.notes_before_approval == []
    assert ending.notes == ["release"]
    assert "All done." in ending.screen
    assert ending.model_turns == 2
    [approval] = ending.approvals
    assert approval["waitedMs"] >= SECONDS * 1000
