"""A real Squid that asks for a password, and that alone knows the names under company.test."""

import secrets
import signal
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from benchmark.processes import reserve_port, serve, wait_for
from deploy.machine import TOOLS, listens

from .certificates import Identity

SQUID = TOOLS / "squid/bin/squid"
USER = "arrestor"
# All that is not an ASCII letter here must be percent-encoded in a URL.
PASSWORD = "hunter@two:/#?%ü"

# Squid writes the user and the password on a line, with `%` and bytes above ASCII percent-encoded.
PASSWORD_CHECK = f"""#!/bin/bash
while read -r user password; do
    printf -v password %b "${{password//%/\\\\x}}"
    if [[ $user == {USER} && $password == '{PASSWORD}' ]]; then echo OK; else echo ERR; fi
done
"""

SETTINGS = """
http_port 127.0.0.1:{port}
https_port 127.0.0.1:{tls_port} tls-cert={identity.certificate} tls-key={identity.key}

auth_param basic program {directory}/check-password
auth_param basic children 1
acl signed_in proxy_auth REQUIRED
# With -n, and no other host allowed, it never asks a name server or leaves this machine.
acl known dstdomain -n {hosts}
http_access deny !signed_in
http_access allow known
http_access deny all
hosts_file {directory}/hosts
dns_nameservers 127.0.0.1
udp_incoming_address 127.0.0.1

logformat visits %rm %>rd %03>Hs
access_log stdio:{directory}/access.log visits
cache_log {directory}/cache.log

# These keep it away from the paths of an installed Squid, and make it quick to start and stop.
cache deny all
cache_effective_user nobody
error_directory {directory}
icon_directory {directory}
max_filedescriptors 1024
mime_table /dev/null
netdb_filename none
pid_filename none
pinger_enable off
shutdown_lifetime 0 seconds
unlinkd_program /bin/true
visible_hostname proxy.company.test
"""


@dataclass(frozen=True)
class Visit:
    method: str
    host: str
    status: int


class Squid:
    def __init__(self, directory: Path, hosts: Iterable[str], identity: Identity, cleanup: ExitStack) -> None:
        """Starts it. It resolves `hosts` to 127.0.0.1, and refuses all others."""
        self.port = reserve_port(cleanup)
        self.tls_port = reserve_port(cleanup)
        self._access_log = directory / "access.log"

        directory.mkdir()
        # Started by root, it writes its logs as another user.
        directory.chmod(0o777)
        names = " ".join(hosts)
        settings = SETTINGS.format(
            port=self.port, tls_port=self.tls_port, identity=identity, directory=directory, hosts=names
        )
        files = {"hosts": f"127.0.0.1 {names}\n", "check-password": PASSWORD_CHECK, "squid.conf": settings}
        for name, text in files.items():
            (directory / name).write_text(text, encoding="utf-8")
            (directory / name).chmod(0o755)

        # Its shared memory is named after the service, so two with one name would collide.
        flags = ["-N", "-n", f"test{secrets.token_hex(4)}", "-f", directory / "squid.conf"]
        log = directory / "output.log"
        cleanup.enter_context(serve(SQUID, *flags, port=self.port, log=log, stop=signal.SIGINT))
        wait_for("Squid's TLS port", lambda: listens("127.0.0.1", self.tls_port))

    def url(self, password: str = PASSWORD) -> str:
        return f"http://{credentials(password)}@127.0.0.1:{self.port}"

    def tls_url(self) -> str:
        return f"https://{credentials(PASSWORD)}@127.0.0.1:{self.tls_port}"

    def visits(self) -> list[Visit]:
        """A tunnel is listed once it has closed."""
        whole_lines = self._access_log.read_text().split("\n")[:-1]
        return [Visit(method, host, int(status)) for method, host, status in map(str.split, whole_lines)]

    def wait_for_visit(self, method: str, host: str, status: int = 200) -> None:
        visit = Visit(method, host, status)
        wait_for(f"{visit} in the proxy's log", lambda: visit in self.visits(), seconds=20)


def credentials(password: str) -> str:
    return f"{USER}:{quote(password, safe='')}"
