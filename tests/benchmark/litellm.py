"""LiteLLM's proxy, to compare model calls with. It has a master key, and no database, policy or audit."""

import json
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .client import ask
from .fleet import DOLLARS_PER_MILLION_TOKENS
from .payloads import OPENING
from .processes import Server, free_port, require, run, serve, wait_for
from .proofs import answer_text
from .rig import CORES, Rig
from .traffic import INSTANT, KEY, Route, Traffic, model_of

PROGRAMS = Path(os.environ["LITELLM_VENV"]) / "bin"
VARIABLES = {
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_LOG": "ERROR",
    "LITELLM_TELEMETRY_DISABLED": "True",
    # Otherwise it fetches these from the internet.
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
}


def version() -> str:
    return run(PROGRAMS / "python", "-c", "from importlib.metadata import version; print(version('litellm'))")


def configuration(upstream: Server) -> object:
    model = model_of(INSTANT)
    prices = {f"{kind}_cost_per_token": price / 1e6 for kind, price in DOLLARS_PER_MILLION_TOKENS.items()}
    provider = {"model": f"openai/{model}", "api_base": f"{upstream.url}/v1", "api_key": "provider-key"}
    return {
        "model_list": [{"model_name": model, "litellm_params": {**provider, **prices}}],
        "general_settings": {"master_key": KEY},
    }


@contextmanager
def start_litellm(rig: Rig) -> Iterator[Server]:
    home, port = rig.new_home("litellm"), free_port()
    (home / "config.yaml").write_text(json.dumps(configuration(rig.upstream)))
    command = (
        *(PROGRAMS / "litellm", f"--config={home / 'config.yaml'}", "--host=127.0.0.1", f"--port={port}"),
        # As many as nginx has.
        f"--num_workers={CORES}",
        # Or a worker that is slow to import is taken for dead.
        "--timeout_worker_healthcheck=120",
    )
    with serve(*command, port=port, log=home / "log", stop=signal.SIGTERM, variables=VARIABLES) as server:
        wait_for("LiteLLM to be ready", lambda: ask(server, "/health/readiness")[0] == 200, seconds=180)
        # One worker answers while another may still be starting.
        server.settle(seconds=120)
        require(OPENING in answer_text(server, Traffic(Route.CHAT)), "LiteLLM did not pass the answer on")
        yield server
