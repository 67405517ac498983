"""Runs the services of docker-compose.yml, as Compose itself resolves them."""

import json
import os
from collections.abc import Mapping
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from .fleet import PATIENT_SETTINGS, Fleet
from .machine import INSTALLED, REPO, TOOLS, Container, Machine, attempt, listens, run, variables

PORTS = (5432, 6379, 7946, 8080, 8090, 8443, 9000, 9090)


def services(profiles: str, shell: Mapping[str, str] | None = None) -> dict[str, Any]:
    """`shell` holds the variables of whoever runs Compose."""
    command = [
        TOOLS / "compose/bin/docker-compose",
        "--env-file=/dev/null",
        "-f",
        REPO / "docker-compose.yml",
    ]
    config = run(*command, "config", "--format=json", env={"COMPOSE_PROFILES": profiles, **(shell or {})})
    return dict(json.loads(config)["services"])


class Project:
    def __init__(self, machine: Machine, profiles: str = "", shell: Mapping[str, str] | None = None) -> None:
        self.machine, self.services = machine, services(profiles, shell)
        self.addresses = {name: machine.address(*PORTS) for name in self.services}
        for name, address in self.addresses.items():
            machine.name(address, name)

    def volume(self, name: str) -> Path:
        return self.machine.directory(f"volumes/{name}")

    def container(self, name: str) -> Container:
        service = self.services[name]
        command = (service.get("entrypoint") or []) + (service.get("command") or [])
        if name == "balancer" and os.geteuid() == 0:
            # Its workers would change to a user that cannot enter the machine's directory.
            command += ["-g", "user root;"]
        env = {key: value for key, value in service.get("environment", {}).items() if value is not None}
        container = Container(name, self.addresses[name], command, env, {INSTALLED: self.machine.programs})
        for target in service.get("tmpfs", []):
            container.mounts[target] = self.machine.directory(f"{name}{target}")
        binds = {}
        for volume in service["volumes"]:
            if volume["type"] == "bind":
                directory = binds[Path(volume["source"])] = self.machine.directory(name + volume["target"])
            else:
                directory = self.volume(volume["source"])
            container.mounts[volume["target"]] = directory
        # The script that fills several volumes works in their parent.
        if name == "secrets":
            parent = self.machine.directory("secrets/secrets")
            for target, directory in container.mounts.items():
                if target.startswith("/secrets/") and not (parent / Path(target).name).exists():
                    (parent / Path(target).name).symlink_to(directory)
            container.mounts["/secrets"] = parent
        for source, directory in binds.items():
            for file in filter(Path.is_file, source.iterdir()):
                (directory / file.name).write_text(self._copy(container, file))
        return container

    def _copy(self, container: Container, file: Path) -> str:
        text = container.translate(file.read_text())
        if file.name == "config.yaml":
            return text.replace("{}", json.dumps(PATIENT_SETTINGS))
        if file.name == "prometheus.yaml":
            # Go has its own resolver, which does not see the machine's names.
            for name, address in self.addresses.items():
                text = text.replace(f'"{name}:', f'"{address}:')
        return text

    def up(self) -> Fleet:
        """Starts all but Grafana, each once those that it depends on are healthy or have completed."""
        order = TopologicalSorter({name: one.get("depends_on", {}) for name, one in self.services.items()})
        order.prepare()
        absent = {"grafana"}
        while order.is_active():
            names = order.get_ready()
            containers = [self.container(name) for name in names if name not in absent]
            for container in containers:
                self._start(container)
            for container in containers:
                self._wait(container)
            order.done(*names)
        client = variables((self.volume("flightdeck-secrets") / "client.env").read_text())
        gateways = [f"http://{self.addresses[f'gateway-{number}']}:8080" for number in (1, 2, 3)]
        owner_token, key = client["ARRESTOR_OWNER_TOKEN"], client["DEMO_KEY"]
        return Fleet(self.machine, self.url("flightdeck"), gateways, owner_token, key)

    def url(self, name: str) -> str:
        return f"http://{self.addresses[name]}:{self.services[name]['ports'][0]['target']}"

    def _start(self, container: Container) -> None:
        name = container.name
        if name == "postgres":
            password = Path(container.translate(container.env["POSTGRES_PASSWORD_FILE"])).read_text()
            self.machine.start_postgres(container.address, container.env["POSTGRES_USER"], password.strip())
        elif self.services[name]["restart"] == "no":
            self.machine.complete(container)
        else:
            self.machine.start(container)

    def _wait(self, container: Container) -> None:
        name = container.name
        service, address = self.services[name], container.address
        if name != "postgres" and "healthcheck" in service:
            test = service["healthcheck"]["test"][1:]
            probe = [container.translate(word.replace("127.0.0.1", address)) for word in test]
            self.machine.wait_for(f"{name} to be healthy", lambda: attempt(*probe).returncode == 0)
        ports = [6379] if name == "redis" else [port["target"] for port in service.get("ports", [])]
        self.machine.wait_for(f"{name} to listen", lambda: all(listens(address, port) for port in ports))
