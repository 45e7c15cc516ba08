"""Imported by a toy program, this brings on the incidents of plan.json, and notes each in occurred.jsonl."""

import json
import os
import threading
import time
from pathlib import Path
from typing import Any

import places
import toy
from staged_faults import FAULTS
from staged_oddities import ODDITIES

SLOW_STEPS = 3
SLOW_STEP_SECONDS = 1.0

PLAN = json.loads(Path("plan.json").read_text())
OCCURRED = Path("occurred.jsonl")


class Stage:
    def __init__(self, incidents: dict[int, dict[str, Any]]) -> None:
        self.waiting = {number: each for number, each in incidents.items() if toy.RANK in each["ranks"]}
        self.has_stepped = False
        self.slow_since: int | None = None  # the step at which the soak let this rank go
        self.slept_in = 0

    def reach(self, place: str, *at_hand: Any) -> None:
        if threading.current_thread() is not threading.main_thread():  # as in a rescue
            return
        self.has_stepped |= place == "optimizer's end"
        # Before its first step, an attempt that hangs would be given all of startup_timeout.
        step = toy.LEDGER.steps + 1 if self.has_stepped else 0
        if self.slow_since:
            self.go_slowly(place, step)
        for number, incident in list(self.waiting.items()):
            is_due = step >= incident["step"] or place in ("start", "exit")
            if is_due and place == incident["place"].replace("outside", "loading"):
                del self.waiting[number]
                note(number, step)
                self.bring_on(incident, step, at_hand)

    def bring_on(self, incident: dict[str, Any], step: int, at_hand: tuple[Any, ...]) -> None:
        if incident["place"] == "outside":
            while not Path(f"go-{os.getpid()}").exists():
                time.sleep(0.1)
            self.slow_since = step
        elif PLAN["faults"]:
            FAULTS[incident["kind"]](incident["share"], *at_hand)
        else:
            ODDITIES[incident["kind"]](incident["seconds"], *at_hand)

    def go_slowly(self, place: str, step: int) -> None:
        """So that a fault from outside meets a program that trains. If it is late, the program waits for it."""
        if place == "loading" and step >= self.slow_since + SLOW_STEPS:
            threading.Event().wait()
        if place == "forward" and step > self.slept_in:
            self.slept_in = step
            time.sleep(SLOW_STEP_SECONDS)


def note(number: int, step: int) -> None:
    line = {"number": number, "rank": toy.RANK, "pid": os.getpid(), "attempt": int(toy.ATTEMPT), "step": step}
    with OCCURRED.open("a") as file:
        file.write(json.dumps(line) + "\n")


def incidents_of_this_attempt() -> dict[int, dict[str, Any]]:
    """All the oddities, or the first fault that has not come yet."""
    if PLAN["oddities"]:
        return dict(enumerate(PLAN["oddities"]))
    number = len(OCCURRED.read_text().splitlines())
    return {number: PLAN["faults"][number]} if number < len(PLAN["faults"]) else {}


places.listen(Stage(incidents_of_this_attempt()).reach)
