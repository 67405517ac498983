"""Questions to one deployment's database."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from .processes import ENVIRONMENT, Failure, Server, wait_for
from .stores import psql

END_OF_ANSWER = "end of answer"
# A table's size includes its TOAST. Partitions are added up.
SIZES = """
    SELECT coalesce(pg_partition_root(oid), oid)::regclass, sum(pg_table_size(oid))
    FROM pg_class WHERE relnamespace = current_schema()::regnamespace AND relkind IN ('r', 'i', 'm')
    GROUP BY 1"""


@dataclass(frozen=True)
class Database:
    """A psql that stays connected, because each new connection would count as Postgres's CPU time."""

    statements: IO[str]
    answers: IO[str]

    def sql(self, statement: str) -> str:
        self.statements.write(f"{statement};\n\\echo {END_OF_ANSWER}\n")
        self.statements.flush()
        answer = ""
        for line in self.answers:
            if line.strip() == END_OF_ANSWER:
                return answer.strip()
            answer += line
        raise Failure(f"psql failed: {answer}")

    def size(self) -> int:
        return int(self.sql("SELECT pg_database_size(current_database())"))

    def sizes(self) -> dict[str, int]:
        """The bytes of each table and each index."""
        return {name: int(size) for name, size in (line.split("|") for line in self.sql(SIZES).splitlines())}

    def has_table(self, name: str) -> bool:
        return self.sql(f"SELECT to_regclass('{name}') IS NOT NULL") == "t"

    def await_lists(self, seconds: int = 180) -> None:
        """Waits until the lists hold every stored event. In the release, they do as soon as it is stored."""
        if self.has_table("unprojected_blocks"):
            is_behind = "SELECT EXISTS (SELECT FROM unprojected_blocks)"
            wait_for("the lists to catch up", lambda: self.sql(is_behind) == "f", seconds)

    def await_session_index(self, live_sessions: int, seconds: int) -> None:
        """Waits until the idle sessions are indexed, which Flightdeck does in the background."""
        if self.has_table("session_index"):
            count = "SELECT count(*) FROM session_index WHERE last_seen IS NULL"
            wait_for("the session index", lambda: int(self.sql(count)) <= live_sessions, seconds, pause=1)


@contextmanager
def connect(postgres: Server, name: str) -> Iterator[Database]:
    with subprocess.Popen(
        [*psql(postgres, name), r"\set ON_ERROR_STOP on", "--file=-"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=ENVIRONMENT,
    ) as process:
        assert process.stdin and process.stdout
        try:
            yield Database(process.stdin, process.stdout)
        finally:
            process.kill()
