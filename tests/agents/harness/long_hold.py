"""Holds a call of each agent for longer than any of them waits for a silent model."""

import threading
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from benchmark.processes import require
from scripted_model.script import Text

from .background import in_background
from .dev import Dev
from .programs import Agent, new_agent
from .rules import ASK_BEFORE_RELEASE
from .workspace import new_workspace

SECONDS = 330


@dataclass(frozen=True)
class Ending:
    notes_before_approval: list[str]
    notes: list[str]
    screen: str
    model_turns: int
    approvals: list[Any]


class LongHolds:
    def __init__(self) -> None:
        self._endings: dict[type[Agent], Future[Ending]] = {}
        self._stopping = threading.Event()

    def start(self, kind: type[Agent], dev: Dev) -> None:
        self._endings[kind] = in_background(self._hold, kind, dev)

    def ending(self, kind: type[Agent]) -> Ending:
        return self._endings[kind].result()

    def stop(self) -> None:
        self._stopping.set()
        wait(self._endings.values())

    def _hold(self, kind: type[Agent], dev: Dev) -> Ending:
        with new_workspace(dev) as workspace, new_agent(kind, workspace) as agent:
            workspace.apply(settings={"approval.timeout-seconds": 900}, policies=[ASK_BEFORE_RELEASE])
            workspace.model.will_answer([agent.note("release")], [Text("All done.")])
            run = agent.start()
            approval = workspace.pending_approval()
            require(not self._stopping.wait(SECONDS), "the tests ended first")
            require(run.is_running(), f"the agent gave up:\n{run.screen()}")
            early = agent.notes()
            workspace.resolve(approval, "approve")
            screen = run.finish()
            return Ending(early, agent.notes(), screen, len(workspace.model.turns), workspace.approvals())
