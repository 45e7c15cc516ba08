"""Turn the probe's slots, and what the system says about their processes, into heartbeats.

Every process of the program that imports torch or clusterrun has a slot: ranks, but also launchers and helpers. The
observer sorts them by rank, and combines each rank's as `combining.py` says. For a rank that lives, it adds
what psutil and the GPU's driver report. In the other direction, it writes the supervisor's requests into the slots.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import psutil

from clusterrun.probe import slot as slots
from clusterrun.probe.measurements import Unfinished, When
from clusterrun.probe.stacks.activity import Activity
from clusterrun.probe.stacks.frames import format_stack
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.runs.live.orders import Orders
from clusterrun.worker import stacks, tree
from clusterrun.worker.combining import copy_measurements
from clusterrun.worker.cpu_io import EffortMeter, Spinner
from clusterrun.worker.devices import gpus
from clusterrun.worker.devices.gpu_reader import GpuReader
from clusterrun.worker.idleness import may_work_unseen
from clusterrun.worker.image_servers import without_image_servers
from clusterrun.worker.memory import MemoryMeter
from clusterrun.worker.probed import Probed

_MOST_UNSEEN_INSPECTED = 4


class _Rank:
    """What is remembered about a rank from one heartbeat to the next."""

    def __init__(self) -> None:
        self.effort = EffortMeter()
        self.host_memory = MemoryMeter()
        self.inspection = 0
        self.inspected_stack = ""  # of a loader worker, or of a program without the probe
        self.progress = 0
        self.log_mark = 0
        self.log_size = 0
        self.gpus: set[int] = set()


class Observer:
    def __init__(self, channel: Path, program_env: Mapping[str, str]) -> None:
        self._channel = channel
        self._probed: dict[str, Probed] = {}
        self._ranks: dict[int, _Rank] = {}
        self._inspection = 0  # the last that was ordered
        self._gpus = GpuReader()
        self._assigned_gpus = gpus.assigned(program_env, self._gpus.at_start)
        self._visible_gpus = gpus.visible(program_env, self._gpus.at_start)

    def observe(self, task: Heartbeat, log_size: int) -> list[Heartbeat]:
        """One heartbeat for each rank of the task, each a copy of `task` with that rank's part filled in."""
        self._find_slots()
        groups = self._by_rank(task.task)
        devices = self._gpus.read()
        running = task.exit_code is None
        anyone_seen = any(p.alive for p in self._probed.values())
        heartbeats = []
        for rank, members in groups.items():
            heartbeat = replace(task, rank=rank, activity=Activity.EXITED)
            memory = self._ranks.setdefault(rank, _Rank())
            if members:
                _copy_the_end(heartbeat, members[0])
                copy_measurements(heartbeat, members, When.ALWAYS)
                with contextlib.suppress(ValueError):  # there are none, or they are being written
                    heartbeat.metrics = json.loads(members[0].slot.read("metrics"))
            if running and members and members[0].alive:
                self._look_at_process(heartbeat, members, memory, devices, alone=len(groups) == 1)
            elif running and not anyone_seen:
                self._look_at_unseen_program(heartbeat, memory, devices)
            if heartbeat.progress != memory.progress:
                memory.progress = heartbeat.progress
                memory.log_mark = memory.log_size
            heartbeat.log_mark = memory.log_mark
            memory.log_size = log_size
            own_gpus = memory.gpus or self._assigned_gpus
            heartbeat.gpu_fault = gpus.faults(own_gpus, devices)
            heartbeat.gpu_squatters = gpus.squatters(own_gpus, self._gpus.at_start)
            heartbeat.gpu_percents = gpus.percents(memory.gpus | self._visible_gpus, devices, self._gpus.at_start)
            heartbeats.append(heartbeat)
        return heartbeats

    def relay(self, orders: Orders, task: int, *, stop: bool) -> None:
        self._inspection = orders.inspection
        for rank, members in self._by_rank(task).items():
            if members:
                members[0].slot.inspections_requested = orders.inspection
            for member in members:
                member.slot.stop_requested = stop
                member.slot.saves_allowed = orders.saves_allowed
            if members and rank == orders.rescue_rank:
                members[0].slot.rescues_requested = orders.rescue

    def end_children_of_exiting(self) -> None:
        for probed in self._probed.values():
            if probed.alive and probed.process and probed.slot.read("activity") == Activity.EXITING.value:
                tree.kill(without_image_servers(tree.descendants(probed.process.pid)))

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
        """The processes of each rank, with its main one first: one that lives, and of those one that trains.

        Processes that know no rank count as the lowest one's, unless they are only the launcher of the ranks.
        """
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
        self, heartbeat: Heartbeat, members: list[Probed], memory: _Rank, devices: list[gpus.Gpu], *, alone: bool
    ) -> None:
        """Fill in what can be known only while the rank's main process lives."""
        probed = members[0]
        slot = probed.slot
        stalled = heartbeat.progress == memory.progress
        stopped = probed.sampler_silent and probed.is_stopped()
        if stalled and probed.sampler_silent and slot.read("activity") != Activity.UNSEEN.value:
            probed.sample_from_outside(stopped=stopped)
            heartbeat.holds_gil = not stopped
        heartbeat.activity = Activity.STOPPED if stopped else _activity(slot)
        copy_measurements(heartbeat, members, When.ALIVE)
        if stalled:
            copy_measurements(heartbeat, members, When.STALLED)
            heartbeat.frozen_on_cuda = bool(slot.frozen_on_cuda) and not probed.sampler_silent
            heartbeat.gpu_spins = heartbeat.frozen_on_cuda and self._spins(probed, devices)
            self._measure_effort(memory.effort, probed, devices, spins=heartbeat.gpu_spins, alone=alone)
        else:
            memory.effort.rest()
        _copy_effort(heartbeat, memory.effort)
        self._inspect(heartbeat, memory, probed)

        call = "" if heartbeat.activity is Activity.UNSEEN else slot.read("call")  # the probe has stood aside
        if not stopped and not heartbeat.holds_gil and (slot.world_size > 1 or call == "init_process_group"):
            heartbeat.call = call
        memory.gpus |= {gpu.index for gpu in devices if slot.pid in dict(gpu.bytes_by_pid)}
        heartbeat.gpu_memory_bytes = gpus.memory_of(slot.pid, devices)
        if probed.process:
            with contextlib.suppress(psutil.Error):
                heartbeat.memory_bytes = probed.process.memory_info().rss
            host = memory.host_memory
            host.measure(probed.process, heartbeat.steps)
            heartbeat.own_bytes = host.own_bytes
            heartbeat.children_bytes = host.children_bytes
            heartbeat.measured_at_step = host.steps

    def _spins(self, probed: Probed, devices: list[gpus.Gpu]) -> bool:
        """Whether a rank that is frozen in one call waits for its GPU, rather than computes on the host.

        One that sleeps does neither. If its GPU is busy, that is for a child or another thread.
        """
        slot = probed.slot
        if not probed.training_thread_runs():
            return False
        spins = gpus.spins(slot.pid, devices, self._gpus.at_start)
        if spins is None:  # as on a MIG instance: then it is taken to, if there may be a collective to wait for
            return bool(slot.world_size > 1 and slot.unfinished != Unfinished.NONE)
        return spins

    def _measure_effort(
        self, effort: EffortMeter, probed: Probed, devices: list[gpus.Gpu], *, spins: bool, alone: bool
    ) -> None:
        slot = probed.slot
        if alone or not probed.process:
            processes = tree.descendants(os.getpid())
        else:
            processes = [probed.process, *tree.descendants(probed.process.pid)]
        if spins:
            effort.measure(processes, Spinner(slot.pid, frozenset(map(int, slot.read("other_threads").split()))))
        else:
            children = {process.pid for process in processes} - {slot.pid}
            effort.measure(processes, gpu_works=gpus.work_for(children, devices, self._gpus.at_start))

    def _inspect(self, heartbeat: Heartbeat, memory: _Rank, probed: Probed) -> None:
        if memory.inspection != self._inspection and heartbeat.activity is Activity.DATA:
            memory.inspected_stack = format_stack(probed.stuck_loader_worker())
        memory.inspection = self._inspection
        heartbeat.loader_stack = memory.inspected_stack
        can_answer = not (heartbeat.holds_gil or heartbeat.activity in (Activity.STOPPED, Activity.UNSEEN))
        heartbeat.inspection = probed.slot.inspections_answered if can_answer else self._inspection
        heartbeat.latest_collectives = probed.slot.read("latest_collectives")  # only now is it sure to be that answer's

    def _look_at_unseen_program(self, heartbeat: Heartbeat, memory: _Rank, devices: list[gpus.Gpu]) -> None:
        """Whether it works matters to a site's `max_idle`, and where its peers wait, as for its `import torch`."""
        heartbeat.activity = Activity.UNSEEN
        processes = tree.descendants(os.getpid())
        memory.effort.measure(processes, gpu_works=may_work_unseen(processes, devices), may_be_a_shell=True)
        _copy_effort(heartbeat, memory.effort)
        if memory.inspection != self._inspection:
            candidates = without_image_servers(processes)[:_MOST_UNSEEN_INSPECTED]
            found = (stacks.from_py_spy(process.pid) for process in candidates)
            memory.inspected_stack = format_stack(next(filter(None, found), []))
        heartbeat.inspection = memory.inspection = self._inspection
        heartbeat.stack = memory.inspected_stack


def _copy_effort(heartbeat: Heartbeat, effort: EffortMeter) -> None:
    heartbeat.busy_ticks = effort.busy_ticks
    heartbeat.compiler_ticks = effort.compiler_ticks
    heartbeat.computing_ticks = effort.computing_ticks
    heartbeat.transfer_ticks = effort.transfer_ticks


def _copy_the_end(heartbeat: Heartbeat, main: Probed) -> None:
    if main.slot.exited_in_this_step:  # else the program caught its own exit, and went on
        heartbeat.exit_stack = main.slot.read("exit_stack")
        heartbeat.exit_message = main.slot.read("exit_message")
        heartbeat.exited_in_a_handler = bool(main.slot.exited_in_a_handler)
    if main.slot.ooms:
        heartbeat.host_bytes = _host_bytes()


@functools.cache
def _host_bytes() -> int:
    return psutil.virtual_memory().total


def _activity(slot: slots.Slot) -> Activity:
    try:
        return Activity(slot.read("activity"))
    except ValueError:  # not yet sampled, or caught in mid-write
        return Activity.OTHER
