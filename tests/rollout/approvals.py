"""What reviewers do."""

import time

from benchmark.processes import wait_for

from .fleet import Fleet
from .history import History
from .replicas import Replica


class Reviewers:
    def __init__(self, fleet: Fleet, history: History) -> None:
        self._fleet = fleet
        self._history = history

    def pending(self) -> dict[str, str]:
        """The ids of the open approvals, by session."""
        approvals = self._fleet.administer("approvals?status=pending")["items"]
        return {approval["sessionId"]: approval["id"] for approval in approvals}

    def await_pending(self, sessions: set[str]) -> None:
        wait_for(
            f"approvals for {sessions}", lambda: sessions <= self.pending().keys(), seconds=20, pause=0.05
        )

    def approve(self, session: str, through: Replica | None = None) -> None:
        self.await_pending({session})
        path = f"approvals/{self.pending()[session]}/resolve?action=approve"
        self._history.approved_at[session] = time.monotonic()
        self._fleet.administer(path, {"reason": "upgrade test"}, through)
