"""A Postgres of its own for each deployment, since it must share that deployment's clock."""

import os
import re
import signal
from pathlib import Path

from benchmark.processes import wait_for
from deploy.machine import POSTGRES_USER, attempt, run

from .process import Process

DATABASE = "arrestor"
# Lines that name a version of Postgres, or that only some versions understand.
UNPORTABLE_LINE = re.compile(r"^(\\(un)?restrict |SET transaction_timeout |-- Dumped ).*\n", re.MULTILINE)


def program(name: str) -> Path:
    return Path(os.environ["PG_BIN"]) / name


class Postgres:
    def __init__(self, process: Process, directory: Path) -> None:
        """Starts it with an empty database."""
        self._server = f"postgres://arrestor@127.0.0.1:{process.port}"
        self.url = f"{self._server}/{DATABASE}"

        directory.mkdir()
        if POSTGRES_USER:
            os.chown(directory, POSTGRES_USER, POSTGRES_USER)
        flags = ["--no-sync", "--auth=trust", "--encoding=UTF8", "--locale=C", "--username=arrestor"]
        run(program("initdb"), "-D", directory, *flags, user=POSTGRES_USER)

        flags = ["-F", "-h", "127.0.0.1", "-p", str(process.port), "-k", "", "--timezone=UTC"]
        process.start(program("postgres"), "-D", directory, *flags, stop=signal.SIGQUIT, user=POSTGRES_USER)
        wait_for("Postgres to be ready", self._is_ready)
        self.restore("")

    def _is_ready(self) -> bool:
        return attempt(program("pg_isready"), "-d", f"{self._server}/postgres").returncode == 0

    def sql(self, statements: str, database: str = DATABASE) -> list[str]:
        """Returns the rows, with `|` between their columns."""
        flags = ["--no-psqlrc", "--quiet", "--no-align", "--tuples-only", "--set=ON_ERROR_STOP=1"]
        url = f"{self._server}/{database}?client_encoding=UTF8"
        return run(program("psql"), *flags, url, stdin=statements).splitlines()

    def dump(self) -> str:
        """Plain SQL, which Postgres 15 and later can restore."""
        dumped = run(program("pg_dump"), "--no-owner", "--no-privileges", self.url)
        return UNPORTABLE_LINE.sub("", dumped)

    def restore(self, dump: str) -> None:
        """Replaces the database."""
        self.sql(f"DROP DATABASE IF EXISTS {DATABASE} WITH (FORCE); CREATE DATABASE {DATABASE}", "postgres")
        self.sql(dump)
