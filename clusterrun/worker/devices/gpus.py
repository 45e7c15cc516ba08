"""A reading of the node's GPUs, and what follows from it for one rank."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

_SPINNING_PERCENT = 90
_WORKING_PERCENT = 5
_SQUATTED_SHARE = 0.1


@dataclass(frozen=True)
class Gpu:
    index: int  # NVML's, which under a device cgroup counts only the job's GPUs. MIG instances follow the last.
    total_bytes: int = 0
    utilisation: int | None = None  # in percent, of the whole device. MIG has none.
    bytes_by_pid: tuple[tuple[int, int], ...] = ()
    fault: str = ""
    uuid: str = ""


def memory_of(pid: int, gpus: Sequence[Gpu]) -> int:
    return sum(used for gpu in gpus for user, used in gpu.bytes_by_pid if user == pid)


def spins(pid: int, gpus: Sequence[Gpu], at_start: Sequence[Gpu]) -> bool | None:
    """Whether a GPU of this process is fully busy, as in a collective that waits. None where that can't be told."""
    known = _utilisations({pid}, gpus, at_start)
    return max(known) >= _SPINNING_PERCENT if known else None


def work_for(pids: Collection[int], gpus: Sequence[Gpu], at_start: Sequence[Gpu]) -> bool:
    """Whether a GPU that one of these processes uses is seen to be at work."""
    return max(_utilisations(pids, gpus, at_start), default=0) >= _WORKING_PERCENT


def may_work_for(pids: Collection[int], gpus: Sequence[Gpu]) -> bool:
    """Whether a GPU that one of these processes uses is not known to be idle."""
    used = [gpu for gpu in gpus if any(user in pids for user, _ in gpu.bytes_by_pid)]
    return any(gpu.utilisation is None or gpu.utilisation >= _WORKING_PERCENT for gpu in used)


def _utilisations(pids: Collection[int], gpus: Sequence[Gpu], at_start: Sequence[Gpu]) -> list[int]:
    """Of the GPUs that these processes use, but for those that another job uses too."""
    foreign = {user for gpu in at_start for user, _ in gpu.bytes_by_pid}
    users = ((gpu.utilisation, {user for user, _ in gpu.bytes_by_pid}) for gpu in gpus)
    return [busy for busy, each in users if busy is not None and not each.isdisjoint(pids) and each.isdisjoint(foreign)]


def percents(indices: Collection[int], gpus: Sequence[Gpu], at_start: Sequence[Gpu]) -> tuple[tuple[int, int], ...]:
    """The index and the utilisation of each given GPU that has one, but for those that another job uses too."""
    foreign = {user for gpu in at_start for user, _ in gpu.bytes_by_pid}
    own = (gpu for gpu in gpus if gpu.index in indices and foreign.isdisjoint(dict(gpu.bytes_by_pid)))
    return tuple((gpu.index, gpu.utilisation) for gpu in own if gpu.utilisation is not None)


def visible(env: Mapping[str, str], gpus: Sequence[Gpu]) -> set[int]:
    """All the GPUs that a task was given, whichever of them its rank would take."""
    return assigned({name: value for name, value in env.items() if name != "LOCAL_RANK"}, gpus)


def faults(indices: Collection[int], gpus: Sequence[Gpu]) -> str:
    """Only on the given GPUs: without cgroups NVML shows other jobs' too."""
    return "; ".join(dict.fromkeys(gpu.fault for gpu in gpus if gpu.fault and gpu.index in indices))


def assigned(env: Mapping[str, str], gpus: Sequence[Gpu]) -> set[int]:
    """The GPU that a rank would take, for one that failed before NVML ever listed it. Empty where that is unsure."""
    names = [name.strip() for name in env.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    # CUDA puts the fastest first, and NVML goes by the bus. They agree where all GPUs are alike.
    same_order = env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({gpu.total_bytes for gpu in gpus} - {0}) <= 1
    indices = []
    for name in names:
        matches = [gpu for gpu in gpus if (same_order and str(gpu.index) == name) or gpu.uuid.startswith(name)]
        if len(matches) != 1:
            break  # as CUDA does at a name that it doesn't know
        indices.append(matches[0].index)
    if "LOCAL_RANK" not in env or len(names) == 1:
        return set(indices)
    return set(indices[int(env["LOCAL_RANK"]) :][:1])


def squatters(indices: Collection[int], at_start: Sequence[Gpu]) -> str:
    """Who held a good part of the given GPUs before the program began. Memory that no process owns may be a cache."""
    found = []
    for gpu in at_start:
        if gpu.index not in indices:
            continue
        held = sum(used for _, used in gpu.bytes_by_pid)
        if held > _SQUATTED_SHARE * gpu.total_bytes:
            pids = ", ".join(str(pid) for pid, _ in gpu.bytes_by_pid)
            found.append(f"other processes ({pids}) held {held / 2**30:.1f} GiB of GPU {gpu.index} at the start")
    return "; ".join(found)
