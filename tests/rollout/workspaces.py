"""The fleet's configuration. It is applied through the release, so it can use nothing newer."""

MAIN = "main"
# A budget applies to every session of its workspace, so it gets a workspace of its own.
BUDGETED = "budgeted"
CALLS_PER_BUDGET = 6
# Its key is paused and resumed.
PAUSABLE = "pausable"
MODEL = "small"
# The tool, model and skill that need approval.
HELD_NAME = "refund"

# A busy machine can miss the default of 50 ms, and a gateway then judges loops and budgets alone.
INSTALL_SETTINGS = {"gateway.agentic.loop-detection.cluster-timeout": "5s"}


def key_of(workspace: str) -> str:
    return f"upgrade-test-key-of-the-workspace-{workspace}"


def fleet_file(upstream_url: str) -> object:
    def workspace(name: str, settings: object) -> object:
        provider = {"id": "models", "api": "openai", "url": f"{upstream_url}/v1", "models": ["*"]}
        return {
            "id": name,
            "settings": settings,
            "keys": [{"name": "agent", "secret": key_of(name)}],
            "policies": [
                {"id": "holds", "planes": ["llm", "a2a"], "tools": [HELD_NAME], "action": "require-approval"}
            ],
            "mcp-servers": [{"id": "tools", "url": f"{upstream_url}/mcp"}],
            "providers": [provider],
            "agents": [{"id": "peer", "url": f"{upstream_url}/a2a"}],
        }

    main_settings = {
        "agentic.loop-detection.auto-kill": True,
        "agentic.loop-detection.max-calls-per-minute": 100_000,
        "approval.required-tools": HELD_NAME,
    }
    budget_settings = {"budget.session-calls": CALLS_PER_BUDGET}
    settings = {MAIN: main_settings, BUDGETED: budget_settings, PAUSABLE: {"budget.session-calls": 0}}
    return {"workspaces": [workspace(name, own_settings) for name, own_settings in settings.items()]}
