"""The servers around Arrestor: the upstream, the proxy to compare with, and Postgres."""

import os
import signal
import time
from contextlib import ExitStack
from pathlib import Path
from string import Template

from . import traffic
from .processes import Server, free_port, run, serve, wait_for

CORES = len(os.sched_getaffinity(0))
IS_ROOT = os.geteuid() == 0
POSTGRES_SETTINGS = ["shared_buffers=512MB", "max_wal_size=4GB"]


class Rig:
    def __init__(self, stack: ExitStack, directory: Path) -> None:
        self.stack, self.directory = stack, directory
        self.upstream = self._start_nginx("upstream", workers=1, result=traffic.result())
        self.proxy = self._start_nginx("proxy", workers=CORES, upstream=self.upstream.port)
        self.postgres = self._start_postgres()
        wait_for("Postgres", lambda: run(*self._psql("postgres"), "SELECT 1", check=False) == "1")

    def _start_nginx(self, role: str, **values: object) -> Server:
        home, port = self.directory / role, free_port()
        home.mkdir()
        for source, target in (("nginx.conf", "nginx.conf"), (f"{role}.conf", "role.conf")):
            template = Template(Path(__file__).with_name(source).read_text())
            (home / target).write_text(template.substitute(values, port=port))
        command = ["nginx", "-p", home, "-c", home / "nginx.conf", "-e", "stderr"]
        if IS_ROOT:
            # The built-in group may not exist on this system.
            command += ["-g", "user root;"]
        return self.stack.enter_context(serve(*command, port=port, log=home / "log", stop=signal.SIGTERM))

    def _start_postgres(self) -> Server:
        home, port = self.directory / "postgres", free_port()
        home.mkdir()
        user = 65534 if IS_ROOT else None
        if user:
            self.directory.chmod(0o711)
            os.chown(home, user, user)
        data = f"--pgdata={home / 'data'}"
        run("initdb", data, "--username=bench", "--auth=trust", "--encoding=UTF8", "--locale=C", user=user)
        settings = [
            f"port={port}",
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            *POSTGRES_SETTINGS,
        ]
        command = ["postgres", "-D", home / "data", *(f"--{setting}" for setting in settings)]
        return self.stack.enter_context(
            serve(*command, port=port, log=home / "log", stop=signal.SIGQUIT, user=user)
        )

    def database_url(self, name: str) -> str:
        return f"postgres://bench@127.0.0.1:{self.postgres.port}/{name}"

    def _psql(self, database: str) -> list[str]:
        return [
            "psql",
            "--no-psqlrc",
            "--tuples-only",
            "--no-align",
            self.database_url(database),
            "--command",
        ]

    def sql(self, statement: str, database: str = "postgres") -> str:
        return run(*self._psql(database), statement)

    def settle(self) -> None:
        """Gives a vacuum up to 10 s to end, so that it does not slow the next run."""
        for _ in range(50):
            before = self.postgres.cpu_seconds()
            time.sleep(0.2)
            if self.postgres.cpu_seconds() - before < 0.025:
                return
