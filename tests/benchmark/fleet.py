"""The workspace that every deployment gets."""

from collections.abc import Mapping, Sequence

from .rig import Rig
from .traffic import HELD_TOOL, INSTANT, KEY, RECORDED, SLOW, STREAMING, VARYING, model_of

WORKSPACE = "bench"
DOLLARS_PER_MILLION_TOKENS = {"input": 2.5, "output": 10}
HIGHEST_LIMIT = 8000
DENIAL = "Ask for less at a time"
# Each call matches the globs of one rule, whose condition is then evaluated and found false.
POLICIES = [
    {"id": "big-lookups", "tools": ["lookup_*"], "when": f"has(args.limit) && args.limit > {HIGHEST_LIMIT}"},
    {
        "id": "long-answers",
        "planes": ["llm"],
        "tools": [model_of("*")],
        "when": f"has(args.max_tokens) && args.max_tokens > {HIGHEST_LIMIT}",
    },
]


def fleet(rig: Rig, settings: Mapping[str, object], issuers: Sequence[object]) -> object:
    urls = {INSTANT: rig.upstream.url, RECORDED: f"{rig.upstream.url}/recorded", STREAMING: rig.streamer.url}
    servers = {
        INSTANT: urls[INSTANT],
        RECORDED: urls[RECORDED],
        VARYING: f"{rig.upstream.url}/varying",
        SLOW: rig.slow_upstream.url,
    }
    workspace: dict[str, object] = {
        "id": WORKSPACE,
        "settings": {
            "agentic.loop-detection.enabled": True,
            "agentic.loop-detection.max-calls-per-minute": 100_000,
            "approval.required-tools": HELD_TOOL,
            "approval.max-open-per-key": 100_000,
            **settings,
        },
        "keys": [{"name": "load", "secret": KEY}],
        "policies": [{**rule, "action": "deny", "message": DENIAL} for rule in POLICIES],
        "mcp-servers": [{"id": name, "url": f"{url}/mcp"} for name, url in servers.items()],
        "providers": [provider(name, url) for name, url in urls.items()],
    }
    # Left out otherwise, so that a build which knows no issuers can still be measured.
    if issuers:
        workspace["issuers"] = issuers
    return {"workspaces": [workspace]}


def provider(name: str, url: str) -> object:
    return {
        "id": name,
        "api": "openai",
        "url": f"{url}/v1",
        "api-key": "provider-key",
        "models": [model_of(name)],
        "prices": {model_of(name): DOLLARS_PER_MILLION_TOKENS},
    }
