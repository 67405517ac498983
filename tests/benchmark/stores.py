"""Starts Postgres and Redis, whose programs must be on PATH."""

import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from .processes import Server, free_port, run, serve, wait_for

IS_ROOT = os.geteuid() == 0


def start_redis(home: Path) -> AbstractContextManager[Server]:
    port = free_port()
    command = ("redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "")
    return serve(*command, port=port, log=home / "log")


@contextmanager
def start_postgres(home: Path, settings: Sequence[str] = ()) -> Iterator[Server]:
    """`home` is an empty directory, and each of `settings` is `NAME=VALUE`."""
    port = free_port()
    # Postgres refuses to run as root.
    user = 65534 if IS_ROOT else None
    if user:
        home.parent.chmod(0o711)
        os.chown(home, user, user)
    data = f"--pgdata={home / 'data'}"
    run("initdb", data, "--username=bench", "--auth=trust", "--encoding=UTF8", "--locale=C", user=user)
    settings = [f"port={port}", "listen_addresses=127.0.0.1", "unix_socket_directories=", *settings]
    command = ["postgres", "-D", home / "data", *(f"--{setting}" for setting in settings)]
    with serve(*command, port=port, log=home / "log", stop=signal.SIGQUIT, user=user) as postgres:
        wait_for("Postgres", lambda: run(*psql(postgres), "SELECT 1", check=False) == "1")
        yield postgres


def database_url(postgres: Server, database: str) -> str:
    return f"postgres://bench@127.0.0.1:{postgres.port}/{database}"


def psql(postgres: Server, database: str = "postgres") -> list[str]:
    """The command that runs a statement, which goes last."""
    url = database_url(postgres, database)
    return ["psql", "--no-psqlrc", "--tuples-only", "--no-align", url, "--command"]
