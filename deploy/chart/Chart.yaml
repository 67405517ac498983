apiVersion: v2
name: arrestor
description: A gateway that stops runaway AI agents and makes risky actions wait for a person
type: application
version: 0.1.0
appVersion: 0.1.0
# For the sleep action of preStop hooks.
kubeVersion: ">=1.30.0-0"
