"""What every step of the scenario works with."""

from dataclasses import dataclass, field

from ..admin import Admin
from ..agent import Agent
from ..deployment import Deployment
from ..fleet import key
from ..upstream import Upstream


@dataclass
class Stage:
    deployment: Deployment
    upstream: Upstream
    admin: Admin
    # It has the key `triage` of the workspace `acme`, and no session.
    agent: Agent
    # What clients were handed and would still hold after an upgrade: tokens, cookies, links and sealed ids.
    held: dict[str, str] = field(default_factory=dict)

    def agent_of(self, workspace: str, session: str) -> Agent:
        return self.agent.with_key(key(workspace)).in_session(session)

    def kill(self, session: str, **options: object) -> None:
        self.admin.post(f"sessions/{session}/kill?workspace_id=acme&wait=true", options)
