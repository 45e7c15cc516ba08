"""Turn the probe's slots, and what the system says about their processes, into heartbeats."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import psutil

from clusterrun.probe import slot as slots
from clusterrun.probe.activity import Activity
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.runs.live.orders import Orders
from clusterrun.worker import gpus, tree
from clusterrun.worker.cpu_io import EffortMeter
from clusterrun.worker.probed import Probed

_SUMMED = (
    *("progress", "steps", "backwards_begun", "batches", "ooms", "saves", "loads"),
    *("data_ms", "compute_ms", "sync_ms", "other_ms"),
)
_COPIED = ("pid", "phase_changes", "collectives", "passes", "new_stacks", "loader_workers", "rescues_answered")
_HIGHEST = ("position", "total_position", "resumed_position", "saved_position")


class _Rank:
    """What is remembered about a rank from one heartbeat to the next."""

    def __init__(self) -> None:
        self.effort = EffortMeter()
        self.progress = 0
        self.log_mark = self.log_size = 0
        self.gpus: set[int] = set()


class Observer:
    def __init__(self, channel: Path, program_env: Mapping[str, str]) -> None:
        self._channel = channel
        self._probed: dict[str, Probed] = {}
        self._ranks: dict[int, _Rank] = {}
        self._nvml = gpus.Nvml()
        self._assigned_gpus = gpus.assigned(program_env, self._nvml.at_start)

    def observe(self, task: Heartbeat, log_size: int) -> list[Heartbeat]:
        """One heartbeat for each rank of the task, each a copy of `task` with that rank's part filled in."""
        self._find_slots()
        groups = self._by_rank(task.task)
        devices = self._nvml.read()
        running = task.exit_code is None
        anyone_seen = any(p.alive for p in self._probed.values())
        heartbeats = []
        for rank, members in groups.items():
            heartbeat = replace(task, rank=rank, activity=Activity.EXITED)
            memory = self._ranks.setdefault(rank, _Rank())
            if members:
                _copy_counters(heartbeat, members)
            if running and members and members[0].alive:
                self._look_at_process(heartbeat, members[0], memory, devices, alone=len(groups) == 1)
            elif running and not anyone_seen:
                heartbeat.activity = Activity.UNSEEN
            if heartbeat.progress != memory.progress:
                memory.progress, memory.log_mark = heartbeat.progress, memory.log_size
            heartbeat.log_mark, memory.log_size = memory.log_mark, log_size
            own_gpus = memory.gpus or self._assigned_gpus
            heartbeat.gpu_fault = gpus.faults(own_gpus, devices)
            heartbeat.gpu_squatters = gpus.squatters(own_gpus, self._nvml.at_start)
            heartbeats.append(heartbeat)
        return heartbeats

    def relay(self, orders: Orders, task: int, *, stop: bool) -> None:
        for rank, members in self._by_rank(task).items():
            for member in members:
                member.slot.stop_requested = stop
            if members and rank == orders.rescue_rank:
                members[0].slot.rescues_requested = orders.rescue

    def end_children_of_exiting(self) -> None:
        for probed in self._probed.values():
            if probed.alive and probed.process and probed.slot.read("activity") == Activity.EXITING.value:
                tree.kill(tree.descendants(probed.process.pid))

    def _find_slots(self) -> None:
        with contextlib.suppress(OSError):
            for name in sorted(os.listdir(self._channel)):  # noqa: PTH208 - the names sort by age
                if name.endswith(slots.SUFFIX) and name not in self._probed:
                    self._probed[name] = Probed(self._channel / name)
        for probed in self._probed.values():
            probed.refresh()
        # Helpers come and go by the thousand in a long run. Of the dead ones only the first, their parent, matters.
        idle_dead = [name for name, p in self._probed.items() if not p.alive and not p.trains and not p.slot.ooms]
        for name in idle_dead[1:]:
            del self._probed[name]

    def _by_rank(self, task: int) -> dict[int, list[Probed]]:
        """The processes of each rank, the one that trains first. Launchers and loader workers import torch too."""
        groups: dict[int, list[Probed]] = {}
        for probed in self._probed.values():
            groups.setdefault(probed.slot.rank, []).append(probed)
        if unranked := groups.pop(slots.NONE, []):
            ranks_live = any(p.alive for members in groups.values() for p in members)
            if not groups or any(p.trains or (p.alive and not ranks_live) for p in unranked):
                groups.setdefault(min(groups, default=task), []).extend(unranked)
        for members in groups.values():
            members.sort(key=lambda p: (not p.alive, not p.slot.progress, not p.slot.world_size))
            if not members[0].alive:
                members.sort(key=lambda p: (p.trains, p.path.name), reverse=True)  # the latest
        return dict(sorted(groups.items())) or {task: []}

    def _look_at_process(
        self, heartbeat: Heartbeat, probed: Probed, memory: _Rank, devices: list[gpus.Gpu], *, alone: bool
    ) -> None:
        slot = probed.slot
        stalled = heartbeat.progress == memory.progress
        stopped = probed.sampler_silent and probed.is_stopped()
        if stalled and probed.sampler_silent and slot.read("activity") != Activity.UNSEEN.value:
            probed.sample_from_outside(stopped=stopped)
            heartbeat.holds_gil = not stopped
        heartbeat.activity = Activity.STOPPED if stopped else _activity(slot)
        heartbeat.phase, heartbeat.phase_timeout = slot.read("phase"), slot.phase_timeout_ms / 1000
        heartbeat.saving, heartbeat.rescuable_position = slot.saving > 0, slot.rescuable_position
        if stalled:
            heartbeat.stack, heartbeat.handling = slot.read("stack"), slot.read("handling")
            heartbeat.frozen_on_cuda = bool(slot.frozen_on_cuda) and not probed.sampler_silent
            heartbeat.gpu_spins = heartbeat.frozen_on_cuda and gpus.spins(slot.pid, devices, self._nvml.at_start)
        if stalled and not heartbeat.gpu_spins:  # a thread that waits for its GPU burns processor time
            memory.effort.measure(_tree(probed, alone=alone))
        else:
            memory.effort.rest()
        heartbeat.busy_ticks, heartbeat.compiler_ticks = memory.effort.busy_ticks, memory.effort.compiler_ticks

        call = slot.read("call")
        if not stopped and not heartbeat.holds_gil and (slot.world_size > 1 or call == "init_process_group"):
            heartbeat.call = call
        memory.gpus |= {gpu.index for gpu in devices if slot.pid in dict(gpu.bytes_by_pid)}
        heartbeat.gpu_memory_bytes = gpus.memory_of(slot.pid, devices)
        with contextlib.suppress(psutil.Error):
            heartbeat.memory_bytes = probed.process.memory_info().rss if probed.process else 0


def _tree(probed: Probed, *, alone: bool) -> Iterator[psutil.Process]:
    if alone or not probed.process:
        yield from tree.descendants(os.getpid())
    else:
        yield probed.process
        yield from tree.descendants(probed.process.pid)


def _activity(slot: slots.Slot) -> Activity:
    try:
        return Activity(slot.read("activity"))
    except ValueError:  # not yet sampled, or caught in mid-write
        return Activity.OTHER


def _copy_counters(heartbeat: Heartbeat, members: list[Probed]) -> None:
    slot = members[0].slot
    for name in _SUMMED:
        setattr(heartbeat, name, sum(getattr(member.slot, name) for member in members))
    for name in _HIGHEST:
        setattr(heartbeat, name, max(getattr(member.slot, name) for member in members))
    for name in _COPIED:
        setattr(heartbeat, name, getattr(slot, name))
    heartbeat.started = slot.steps > 0
    heartbeat.beats_only = slot.beats > 0 and not (slot.backwards_begun or slot.optimizer_steps)
    heartbeat.oom, heartbeat.rescue_failure = slot.read("oom"), slot.read("rescue_failure")
    heartbeat.oom_fresh = slot.oom_progress == slot.progress
    heartbeat.oom_unanswered = heartbeat.oom_fresh and slot.oom_passes == slot.passes
    heartbeat.cooperates, heartbeat.accumulates = bool(slot.cooperates), bool(slot.accumulates)
    heartbeat.stop_seen = any(member.slot.stop_seen for member in members)
    heartbeat.notes = tuple(dict.fromkeys(line for m in members for line in m.slot.read("notes").split("\n")[:-1]))
    with contextlib.suppress(ValueError):
        heartbeat.metrics = json.loads(slot.read("metrics"))
