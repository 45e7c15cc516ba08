"""The cluster file's schema: what a site says once, so that one job file works on all of its partitions.

`Cluster` is the whole file. `PartitionSettings` holds the keys that may stand in a partition, or at the top for all of
them. `cluster_files.py` finds and merges the files, and `plan.py` applies one partition to a job. A key is added as
`job.py` describes, and documented in docs/cluster-file.md.
"""

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, WithJsonSchema, field_validator

from clusterrun.errors import Mistake
from clusterrun.records.causes import Cause
from clusterrun.spec.container import ContainerSection
from clusterrun.spec.job import ResourceAmounts, Resources
from clusterrun.spec.reading.values import (
    SCALAR,
    BashLines,
    Choice,
    Count,
    Flag,
    Line,
    Memory,
    Names,
    Positive,
    Seconds,
    Section,
    TimeLimit,
    Variables,
    Words,
    one_or_many,
    to_line,
    to_list,
)
from clusterrun.spec.sbatch.directives import FROM_RESOURCES, RESERVED, Directives
from clusterrun.spec.sbatch.options import full_name

Route = Literal["relaunch", "requeue", "resubmit"]
if TYPE_CHECKING:
    LoggedCause = str
else:
    LoggedCause = Literal[tuple(cause.value for cause in Cause if cause.traits.for_site_signatures)]
ROUTES: tuple[Route, ...] = get_args(Route)
# Directives that a job gives under another name. `forbid: [gpus-per-task]` is about a spelling, and leaves GPUs alone.
_FORBIDDEN_AS = {"mem": "memory", "cpus-per-task": "cpus_per_task", "no-requeue": "requeue"}
_SET_FOR_SRUN = ("nodes", "ntasks", "ntasks-per-node", "output", "error")


def _to_srun_arguments(value: Any) -> list[str]:
    """`srun_args` as single words. Options that clusterrun gives to srun itself are refused."""
    words = []
    for text in map(to_line, to_list(value)):
        # A string is split as bash would. So is a list's item like `--mpi pmix`, but not one like `--comment=a b`.
        holds_several_words = isinstance(value, str) or re.match(r"-[\w-]+\s", text)
        try:
            words += shlex.split(text) if holds_several_words else [text]
        except ValueError:
            raise ValueError("which has an unfinished quote or escape.\nFinish it.") from None
    for word in words:
        name = full_name(word.partition("=")[0] if word.startswith("--") else word[:2])
        if word.startswith("-") and name in _SET_FOR_SRUN:
            raise ValueError(f"but clusterrun sets --{name} itself.\nRemove it.")
    return words


def _to_gpu_types(value: Any) -> Any:
    """A mapping from each type's name in job files to its name in SLURM. In a list, the two are the same."""
    if isinstance(value, dict):
        return {name: name if slurm_name is None else slurm_name for name, slurm_name in value.items()}
    names = value.split(",") if isinstance(value, str) else to_list(value)
    return {name: name for name in map(to_line, names)}


def _to_requirement(value: Any) -> str:
    """An entry of `require`, as the name of a key of `resources` or of an sbatch directive."""
    name = to_line(value)
    name = name if name in Resources.model_fields else full_name(name)
    if name in RESERVED:
        raise ValueError(f"but no job can give --{name}: {RESERVED[name]}.\nRemove it.")
    return FROM_RESOURCES.get(name, name)


def _to_prohibition(value: Any) -> str:
    """An entry of `forbid`, as the name of an sbatch directive or of a key of `resources`."""
    name = to_line(value)
    if not re.fullmatch(r"-{0,2}[A-Za-z][A-Za-z0-9_-]*", name):
        raise ValueError("which is not the name of a directive.\nWrite names without values, like [qos, exclusive].")
    name = name if name in Resources.model_fields else full_name(name)
    return _FORBIDDEN_AS.get(name, name)


def _to_pattern(value: Any) -> str:
    pattern = to_line(value)
    try:
        matches_anything = re.search(pattern, "")
    except (re.error, OverflowError) as error:
        raise ValueError(f"which is not a regular expression: {error}.\nEscape its special characters.") from None
    if matches_anything:
        raise ValueError("which matches every line.\nWrite some words of the message.")
    return pattern


def _to_address_pattern(value: Any) -> str:
    pattern = to_line(value)
    if not re.fullmatch(r"[\w.-]*\{node\}[\w.-]*", pattern):
        raise ValueError("which is not a host name around {node}.\nWrite one like '{node}-ib', in quotes.")
    return pattern


class Limits(Section):
    time: TimeLimit | None = Field(default=None, description="The longest time limit.")
    nodes: Positive | None = Field(default=None, description="The most nodes.")
    min_nodes: Positive | None = Field(default=None, description="The fewest nodes.")
    gpus: Count | None = Field(default=None, description="The most GPUs, over all nodes.")
    gpus_per_node: Count | None = Field(default=None, description="The most GPUs on a node.")
    min_gpus_per_node: Count | None = Field(default=None, description="The fewest GPUs on a node.")
    cpus_per_node: Positive | None = Field(default=None, description="The most CPUs on a node.")
    memory: Memory | None = Field(default=None, description="The most memory on a node.")


class Policy(Section):
    max_attempts: Positive | None = Field(default=None, description="Caps recovery.max_attempts.")
    max_retries: Count | None = Field(default=None, description="Caps recovery.max_retries.")
    routes: Names[Choice[Route]] = Field(default=ROUTES, description="How a new attempt may start.")
    max_idle: Seconds | None = Field(default=None, description="Caps every timeout of the watchdog.")


class Signature(Section):
    cause: Choice[LoggedCause] = Field(description="What a matching log line means.")
    pattern: Annotated[str, BeforeValidator(_to_pattern)] = Field(description="A regular expression.")


class PartitionSettings(Section):
    """What can be set for one partition, or at the top of the file for all of them."""

    limits: Limits = Field(default_factory=Limits, description="A job beyond these is refused before sbatch.")
    defaults: ResourceAmounts = Field(default_factory=ResourceAmounts, description="Defaults for a job's resources.")
    gpu_request: Choice[Literal["gres", "gpus-per-node", "gpus-per-task", "none"]] = Field(
        default="gres", description="The directive that asks for GPUs."
    )
    gpu_types: Annotated[
        dict[str, Line],
        BeforeValidator(_to_gpu_types),
        WithJsonSchema({"type": ["array", "object", "string"]}),
    ] = Field(default={}, description="The GPU types on offer: a list, or a mapping to SLURM's names for them.")
    gpu_type_request: Choice[Literal["name", "constraint"]] = Field(
        default="name", description="name puts the type in the GPU request; constraint writes --constraint."
    )
    memory_request: Choice[Literal["mem", "mem-per-cpu", "mem-per-gpu", "none"]] = Field(
        default="mem", description="The directive that resources.memory is converted to."
    )
    sbatch: Directives = Field(default={}, description="Directives for every job. null removes one.")
    require: Names[Annotated[str, BeforeValidator(_to_requirement)]] = Field(
        default=(), description="Directives or resources that the job must give."
    )
    forbid: Names[Annotated[str, BeforeValidator(_to_prohibition)]] = Field(
        default=(), description="Directives or resources that the job may not give."
    )
    policy: Policy = Field(default_factory=Policy, description="Bounds that no job can loosen.")
    setup: BashLines = Field(default=(), description="Bash lines, run before the job's own.")
    health_check: BashLines = Field(
        default=(), description="Bash lines, run on every node of a new allocation. A failure excludes that node."
    )
    health_check_timeout: Seconds = Field(default=300, description="How long health_check may take on a node.")
    env: Variables = Field(default={}, description="Environment variables. The job's own win.")
    container: ContainerSection = Field(
        default_factory=ContainerSection, description="Defaults for the jobs that have a `container`."
    )
    container_by_default: Flag = Field(
        default=False,
        description="Every job runs in container.image, unless it names another or has `container: none`.",
    )
    srun_args: Annotated[tuple[str, ...], BeforeValidator(_to_srun_arguments), one_or_many(SCALAR)] = Field(
        default=(), description="Extra arguments for the srun that starts the workers."
    )
    master_addr: Annotated[str, BeforeValidator(_to_address_pattern)] = Field(
        default="{node}", description="MASTER_ADDR, where {node} is the first node's name."
    )
    template: Annotated[Path, BeforeValidator(to_line), WithJsonSchema(SCALAR)] | None = Field(
        default=None, description="A Jinja template for the sbatch script, relative to this file."
    )


class Partition(PartitionSettings):
    description: Line | None = Field(default=None, description="A few words for `clusterrun cluster show`.")
    slurm_partition: Words | None = Field(
        default=None, description="SLURM's name for it. Default: this entry's name. null writes no --partition."
    )


class Cluster(PartitionSettings):
    """A clusterrun cluster file. Once it is loaded, each partition holds the settings that it inherits."""

    default_partition: Words | None = Field(default=None, description="The partition of a job that names none.")
    partitions: dict[str, Partition] = Field(default={}, description="The partitions that jobs can name.")
    runs_dir: Line | None = Field(default=None, description="Where runs are kept. ~ and $VARIABLES are expanded.")
    usage_dir: Line | None = Field(
        default=None, description="Where runs leave summaries for `clusterrun cluster usage`."
    )
    signatures: Annotated[tuple[Signature, ...], BeforeValidator(to_list)] = Field(
        default=(), description="Log lines that reveal a cause at this site."
    )

    @field_validator("partitions", mode="before")
    @classmethod
    def _name_partitions(cls, entries: Any) -> Any:
        """Checks each entry's name, and makes it the default of the entry's `slurm_partition`."""
        if not isinstance(entries, dict):
            return entries
        named = {}
        for name, entry in entries.items():
            if not re.fullmatch(r"[\w.,+@/-]+", name):
                raise Mistake((name,), "but its name is not valid.\nUse letters, digits, `_` and `-`.")
            if isinstance(entry, dict | None):
                named[name] = {"slurm_partition": name} | (entry or {})
            else:
                named[name] = entry  # pydantic refuses it
        return named


def unlisted_partition(cluster: Cluster, name: str | None) -> Partition:
    """The settings for all partitions, for a job on a cluster whose file has no entry for it."""
    shared = {key: getattr(cluster, key) for key in PartitionSettings.model_fields}
    return Partition.model_validate(shared | {"slurm_partition": name})
