"""What a load balancer does, done in the client: it picks each ready replica in turn, and never retries."""

import itertools
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from benchmark.processes import Failure, wait_for

from .replicas import Replica


class Balancer:
    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._replicas = list(replicas)
        self._turns = itertools.count()
        self._lock = threading.Lock()
        self._open_requests: Counter[Replica] = Counter()
        self._drained: Replica | None = None

    @contextmanager
    def pick(self) -> Iterator[Replica]:
        """Yields a ready replica, for the length of one request."""
        first = next(self._turns) % len(self._replicas)
        for replica in self._replicas[first:] + self._replicas[:first]:
            with self._lock:
                if replica is self._drained:
                    continue
                self._open_requests[replica] += 1
            try:
                if replica.is_ready():
                    yield replica
                    return
            finally:
                with self._lock:
                    self._open_requests[replica] -= 1
        raise Failure(f"none of {[replica.name for replica in self._replicas]} is ready")

    @contextmanager
    def drained(self, replica: Replica) -> Iterator[None]:
        """Sends the replica nothing meanwhile. Afterwards only its readiness decides.

        This stands for the chart's preStop pause. Without it, a connection could be
        waiting to be accepted just as the listener closes, which no server can prevent.
        """
        with self._lock:
            self._drained = replica
        wait_for(f"the requests to {replica.name} to end", lambda: self._open_requests[replica] == 0)
        yield
        self._drained = None
