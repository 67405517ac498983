"""The servers around Arrestor: the upstreams, the proxy to compare with, Postgres and Redis."""

import os
import signal
import sys
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from string import Template

from . import payloads
from .processes import Server, free_port, run, serve
from .stores import IS_ROOT, database_url, psql, start_postgres, start_redis

CORES = len(os.sched_getaffinity(0))
POSTGRES_SETTINGS = ["shared_buffers=512MB", "max_wal_size=4GB"]


class Rig:
    def __init__(self, stack: ExitStack, directory: Path) -> None:
        self.stack, self.directory = stack, directory
        answers = {
            "tool_result": payloads.tool_result(),
            "varying_tool_result": payloads.varying_tool_result("${request_id}"),
            "completion": payloads.completion(),
        }
        self.upstream = stack.enter_context(self._start_nginx("upstream", "upstream", workers=1, **answers))
        self.streamer = stack.enter_context(self._start_module("streamer"))
        self.slow_upstream = stack.enter_context(self._start_module("slow_upstream"))
        self.proxy = stack.enter_context(self.start_proxy("proxy", self.upstream, buffering="on"))
        self.postgres = stack.enter_context(start_postgres(self.new_home("postgres"), POSTGRES_SETTINGS))

    def new_home(self, name: str) -> Path:
        home = self.directory / name
        home.mkdir()
        return home

    def received(self) -> list[str]:
        """The bodies that have reached the recorded upstream."""
        return (self.directory / "upstream" / "received").read_text().splitlines()

    def start_proxy(self, name: str, upstream: Server, buffering: str) -> AbstractContextManager[Server]:
        return self._start_nginx(name, "proxy", workers=CORES, upstream=upstream.port, buffering=buffering)

    def start_redis(self, name: str) -> AbstractContextManager[Server]:
        return start_redis(self.new_home(name))

    def _start_module(self, name: str) -> AbstractContextManager[Server]:
        port, log = free_port(), self.new_home(name) / "log"
        return serve(sys.executable, "-m", f"{__package__}.{name}", port, port=port, log=log)

    def _start_nginx(self, name: str, role: str, **values: object) -> AbstractContextManager[Server]:
        home, port = self.new_home(name), free_port()
        for source, target in (("nginx.conf", "nginx.conf"), (f"{role}.conf", "role.conf")):
            template = Template(Path(__file__).with_name(source).read_text())
            (home / target).write_text(template.substitute(values, port=port))
        command = ["nginx", "-p", home, "-c", home / "nginx.conf", "-e", "stderr"]
        if IS_ROOT:
            # The built-in group may not exist on this system.
            command += ["-g", "user root;"]
        return serve(*command, port=port, log=home / "log", stop=signal.SIGTERM)

    def database_url(self, name: str) -> str:
        return database_url(self.postgres, name)

    def sql(self, statement: str, database: str = "postgres") -> str:
        return run(*psql(self.postgres, database), statement)

    def settle(self) -> None:
        """Gives a vacuum up to 10 s to end, so that it does not slow the next run."""
        self.postgres.settle(seconds=10)
