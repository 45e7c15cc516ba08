"""A partition as SLURM describes it, parsed from the text that versions 22.05 to 26.05 print alike."""

import re
from dataclasses import dataclass

from clusterrun.spec.cluster import Limits
from clusterrun.spec.reading.units import UNLIMITED

SINFO_FORMAT = "%R|%c|%m|%G|%f"
# The value that each of scontrol's fields has in a partition that anyone may use.
_UNRESTRICTED = {
    **dict.fromkeys(("AllowGroups", "AllowAccounts", "AllowQos"), "ALL"),
    **dict.fromkeys(("DenyAccounts", "DenyQos"), ""),
    "QoS": "N/A",
    "RootOnly": "NO",
}


@dataclass(frozen=True)
class LivePartition:
    name: str
    state: str
    is_default: bool
    limits: Limits
    gpu_types: tuple[str, ...]
    features: tuple[str, ...]
    restrictions: tuple[str, ...]  # in SLURM's words, such as AllowAccounts=speech


@dataclass(frozen=True)
class _NodeKind:
    cpus: int
    mebibytes: int
    gpus: tuple[tuple[str | None, int], ...]  # type and count
    features: tuple[str, ...]


def parse_partitions(scontrol: str, sinfo: str) -> list[LivePartition]:
    """The partitions in the output of `scontrol --oneliner show partition`, and of `sinfo` in `SINFO_FORMAT`."""
    kinds: dict[str, list[_NodeKind]] = {}
    for line in sinfo.splitlines():
        if match := re.fullmatch(r"([^|]+)\|([0-9]+)\+?\|([0-9]+)\+?\|([^|]*)\|(.*)", line.strip()):
            name, cpus, mebibytes, gres, features = match.groups()
            listed = tuple(each for each in features.split(",") if each not in ("", "(null)"))
            kinds.setdefault(name, []).append(_NodeKind(int(cpus), int(mebibytes), _gpus(gres), listed))
    described = (dict(re.findall(r"(?<!\S)(\w+)=(\S*)", line)) for line in scontrol.splitlines())
    return [_partition(each, kinds.get(each["PartitionName"], [])) for each in described if "PartitionName" in each]


def _gpus(gres: str) -> tuple[tuple[str | None, int], ...]:
    """The type and the count of each kind of GPU in a node's GRES."""
    entries = re.sub(r"\(.*?\)|:no_consume", "", gres).split(",")  # as in gpu:a100:4(S:0,1),nvme:3600
    matches = (re.fullmatch(r"gpu(?::([^:]+))?:([0-9]+)", entry) for entry in entries)
    return tuple((match[1], int(match[2])) for match in matches if match)


def _partition(fields: dict[str, str], kinds: list[_NodeKind]) -> LivePartition:
    def lowest(available: int, rule: str) -> int | None:
        """The lesser of what the nodes have and what the partition's `rule` allows. 0 stands for not known."""
        allowed = int(fields[rule]) if fields.get(rule, "").isdecimal() else 0
        return min(filter(None, (available, allowed)), default=None)

    time = fields.get("MaxTime", UNLIMITED)
    limits = {
        "time": time if re.fullmatch(r"[0-9:-]+", time) else None,
        "nodes": lowest(int(fields.get("TotalNodes", 0)), "MaxNodes"),
        "min_nodes": fields["MinNodes"] if int(fields.get("MinNodes", 0)) > 1 else None,
        "gpus_per_node": max((sum(count for _, count in kind.gpus) for kind in kinds), default=0),
        "cpus_per_node": lowest(max((kind.cpus for kind in kinds), default=0), "MaxCPUsPerNode"),
        # A node whose memory was never configured reports 1.
        "memory": lowest(max((kind.mebibytes for kind in kinds if kind.mebibytes > 1), default=0), "MaxMemPerNode"),
    }
    return LivePartition(
        name=fields["PartitionName"],
        state=fields.get("State", "UP") if limits["nodes"] and kinds else "without nodes",
        is_default=fields.get("Default") == "YES",
        limits=Limits.model_validate(limits),
        gpu_types=tuple(sorted({name for kind in kinds for name, _ in kind.gpus if name})),
        features=tuple(sorted({name for kind in kinds for name in kind.features})),
        restrictions=tuple(
            f"{key}={fields[key]}" for key, free in _UNRESTRICTED.items() if fields.get(key, free) != free
        ),
    )
