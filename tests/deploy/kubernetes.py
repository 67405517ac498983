"""A real API server, Helm, and a stand-in for the nodes that would run a release's pods."""

import base64
import json
import re
import secrets
import ssl
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from .machine import INSTALLED, REPO, TOOLS, Container, Machine, answers, attempt, listens

CHART = REPO / "deploy/chart"
EXAMPLES = sorted((CHART / "ci").glob("*-values.yaml"))
PROGRAMS = TOOLS / "kubernetes/bin"

Object = dict[str, Any]


class Cluster:
    def __init__(self, machine: Machine) -> None:
        directory = machine.directory("kubernetes")
        address, token = machine.address(2379, 2380, 6443), secrets.token_hex()
        clients, peers = f"http://{address}:2379", f"http://{address}:2380"
        machine.spawn(
            "etcd",
            PROGRAMS / "etcd",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        )
        machine.wait_for("etcd", lambda: answers(f"{clients}/health"))

        key, tokens, authority = directory / "key", directory / "tokens", directory / "apiserver.crt"
        key.write_bytes(
            ec.generate_private_key(ec.SECP256R1()).private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.TraditionalOpenSSL,
                serialization.NoEncryption(),
            )
        )
        tokens.write_text(f"{token},admin,admin,system:masters\n")
        url = f"https://{address}:6443"
        machine.spawn(
            "kube-apiserver",
            PROGRAMS / "kube-apiserver",
            f"--etcd-servers={clients}",
            f"--bind-address={address}",
            f"--advertise-address={address}",
            "--endpoint-reconciler-type=none",
            f"--cert-dir={directory}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--service-account-issuer={url}",
            "--service-cluster-ip-range=10.96.0.0/16,fd00:96::/112",
        )
        machine.wait_for("the API server", lambda: listens(address, 6443))
        self.url, self.authority = url, authority
        self.api = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=authority),
            trust_env=False,
            timeout=30,
        )
        machine.wait_for("the API server to be ready", lambda: answers("/readyz", self.api))
        self._env = {
            "HOME": str(directory),
            "HELM_KUBEAPISERVER": url,
            "HELM_KUBETOKEN": token,
            "HELM_KUBECAFILE": str(authority),
        }
        for kind in "ServiceMonitor", "PrometheusRule":
            self._define(kind)
        path = "/apis/monitoring.coreos.com/v1/prometheusrules"
        machine.wait_for("the custom resources", lambda: answers(path, self.api))

    def _define(self, kind: str) -> None:
        """A resource of the Prometheus Operator, without its schema."""
        group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        }
        definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        self.request("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)

    def request(self, method: str, path: str, body: object = None) -> Any:
        answer = self.api.request(method, path, json=body)
        assert answer.is_success, answer.text
        return answer.json()

    def helm(self, *arguments: object, values: object = None) -> subprocess.CompletedProcess[str]:
        flags = ["--values", "-"] if values else []
        return attempt(PROGRAMS / "helm", *arguments, *flags, env=self._env, stdin=json.dumps(values))


class Release:
    """The release `arrestor`, in a namespace of its own that admits only restricted pods."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.namespace = cluster, f"test-{secrets.token_hex(4)}"
        self.path = f"/api/v1/namespaces/{self.namespace}"
        metadata = {"name": self.namespace, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        cluster.request("POST", "/api/v1/namespaces", {"metadata": metadata})

    def attempt(self, verb: str, *flags: object, values: object = None) -> subprocess.CompletedProcess[str]:
        chart = [CHART] if verb in ("install", "upgrade", "template") else []
        return self.cluster.helm(
            *verb.split(), "arrestor", *chart, "-n", self.namespace, *flags, values=values
        )

    def helm(self, verb: str, *flags: object, values: object = None) -> str:
        ended = self.attempt(verb, *flags, values=values)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    def objects(self, *kinds: str) -> list[Object]:
        manifest = yaml.safe_load_all(self.helm("get manifest"))
        return [found for found in manifest if found and found["kind"] in kinds]

    def secret(self, name: str) -> dict[str, str]:
        data = self.cluster.request("GET", f"{self.path}/secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def create_secret(self, name: str, data: dict[str, str]) -> None:
        self.cluster.request("POST", f"{self.path}/secrets", {"metadata": {"name": name}, "stringData": data})

    def pods(self) -> list[Object]:
        """What the controllers would create. A claim becomes an empty directory."""
        pods = []
        for owner in self.objects("Deployment", "StatefulSet"):
            template, claims = owner["spec"]["template"], owner["spec"].get("volumeClaimTemplates", [])
            volumes = [{"name": claim["metadata"]["name"], "emptyDir": {}} for claim in claims]
            spec = {**template["spec"], "volumes": template["spec"].get("volumes", []) + volumes}
            for number in range(owner["spec"].get("replicas", 1)):
                metadata = {**template["metadata"], "name": f"{owner['metadata']['name']}-{number}"}
                pods.append({"metadata": metadata, "spec": spec})
        return pods


def selects(selector: dict[str, str], found: Object) -> bool:
    return bool(selector.items() <= found["metadata"]["labels"].items())


def port_number(pod: Object, port: int | str) -> int:
    ports = pod["spec"]["containers"][0]["ports"]
    [number] = [one["containerPort"] for one in ports if port in (one["name"], one["containerPort"])]
    return int(number)


@dataclass
class Pod:
    manifest: Object
    address: str

    @property
    def name(self) -> str:
        return str(self.manifest["metadata"]["name"])

    @property
    def url(self) -> str:
        return f"http://{self.address}:{port_number(self.manifest, 'http')}"

    def passes(self, probe_name: str) -> bool:
        probe = self.manifest["spec"]["containers"][0][probe_name]
        if get := probe.get("httpGet"):
            return answers(f"http://{self.address}:{port_number(self.manifest, get['port'])}{get['path']}")
        return listens(self.address, port_number(self.manifest, probe["tcpSocket"]["port"]))


class Node:
    """Runs a release's pods. A Service's name resolves to the addresses of the pods that it selects."""

    def __init__(self, machine: Machine, release: Release) -> None:
        self.machine, self.release = machine, release
        self.pods = []
        services = release.objects("Service")
        for manifest in release.pods():
            ports = [port["containerPort"] for port in manifest["spec"]["containers"][0]["ports"]]
            pod = Pod(manifest, machine.address(*ports))
            self.pods.append(pod)
            for service in services:
                if selects(service["spec"]["selector"], manifest):
                    for port in service["spec"]["ports"]:
                        assert port_number(manifest, port.get("targetPort", port["port"])) == port["port"]
                    machine.name(pod.address, f"{service['metadata']['name']}.{release.namespace}.svc")

    def of(self, component: str) -> list[Pod]:
        return [pod for pod in self.pods if selects({"app.kubernetes.io/component": component}, pod.manifest)]

    def start(self, pods: list[Pod]) -> None:
        for pod in pods:
            for container in pod.manifest["spec"].get("initContainers", []):
                self.machine.complete(self._container(pod, container))
            self.machine.start(self._container(pod, pod.manifest["spec"]["containers"][0]))
        self.machine.wait_for("ready pods", lambda: all(pod.passes("readinessProbe") for pod in pods))
        assert all(pod.passes("livenessProbe") for pod in pods)

    def _container(self, pod: Pod, container: Object) -> Container:
        env: dict[str, str] = {}

        def expand(text: str) -> str:
            return re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], text)

        for variable in container.get("env", []):
            name, source = variable["name"], variable.get("valueFrom", {})
            if reference := source.get("secretKeyRef"):
                secret = self.release.secret(reference["name"])
                if reference["key"] in secret or not reference.get("optional"):
                    env[name] = secret[reference["key"]]
            elif source:
                assert source == {"fieldRef": {"fieldPath": "metadata.name"}}
                env[name] = pod.name
            else:
                env[name] = expand(variable["value"])
        volumes = {volume["name"]: volume for volume in pod.manifest["spec"]["volumes"]}
        mounts = {INSTALLED: self.machine.programs}
        for mount in container.get("volumeMounts", []):
            mounts[mount["mountPath"]] = self._volume(pod, volumes[mount["name"]])
        command = container.get("command", ["arrestor"]) + container.get("args", [])
        return Container(pod.name, pod.address, [expand(word) for word in command], env, mounts)

    def _volume(self, pod: Pod, volume: Object) -> Path:
        files = {}
        if "secret" in volume:
            files = self.release.secret(volume["secret"]["secretName"])
        elif "configMap" in volume:
            path = f"{self.release.path}/configmaps/{volume['configMap']['name']}"
            files = self.release.cluster.request("GET", path)["data"]
        directory = self.machine.directory(f"{pod.name}/{volume['name']}")
        for name, content in files.items():
            (directory / name).write_text(content)
        return directory
