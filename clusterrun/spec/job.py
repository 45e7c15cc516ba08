"""The job file's schema: one pydantic model for the file, `Job`, and one for each of its sections.

`reading/` turns the YAML into text values, these models give each a type and a default, and `plan.py` resolves the
result against the cluster file. The rest of clusterrun reads a key as an attribute, as in `plan.job.batch.size`.

To add a key:

1. Add a field to `Job`, or to its section's model, with a `description` and a default. Plans that were stored before
   the key existed get that default, so it must mean "as before", or `runs/plans.py` must give them
   another. A new section is a subclass of `Section`.
2. Take its type from `reading/values.py` (`Flag`, `Positive`, `Seconds`, `Line`, `Choice[Literal[...]]` and so on).
   Values arrive as text, and those types convert them and word the errors. A converter of your own raises
   `ValueError`, and must accept its own result too, because a stored plan is read through it again.
3. If the key can clash with another, add an error to `checks/mistakes.py` or a warning to `checks/advice.py`.
4. Add a row to the table of keys in docs/job-file.md; a test fails until you do. Add a case to `READINGS` in
   tests/spec/test_job_file.py.
5. Read it where it takes effect, from `plan.job`. The pure rules never see a plan: `runs/plans.py` copies keys into
   their settings. Nor does a worker: `watchdog/attempt/launching.py` hands it what it needs.

Overrides on the command line, suggestions for a misspelt key, `clusterrun schema` and plan.json follow from the field.
"""

import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema, field_validator, model_validator

from clusterrun.errors import Mistake
from clusterrun.spec.container import ContainerSection
from clusterrun.spec.reading.values import (
    AMOUNT,
    FALSE_WORDS,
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
    Text,
    TimeLimit,
    Variables,
    Word,
    Words,
    one_or_many,
    to_line,
    to_list,
    to_seconds,
    to_text,
    whole_number,
)
from clusterrun.spec.sbatch.directives import Directives
from clusterrun.spec.shell.placeholders import BUILT_IN


def _to_command(value: Any) -> str | tuple[str, ...]:
    """A string, which bash runs, or a tuple of words, which run as they are."""
    command = tuple(map(to_text, value)) if isinstance(value, list | tuple) else to_text(value)
    if not "".join(command).strip():
        raise ValueError("which is empty.\nWrite what to run, like `python train.py`.")
    return command


def _to_arguments(value: Any) -> str:
    """`resume.args` as one line of bash, from a string or a list of words."""
    text = shlex.join(map(to_text, value)) if isinstance(value, list) else to_text(value)
    text = text.replace("\\\n", " ").replace("\n", " ").strip()
    try:
        shlex.split(text)
    except ValueError:
        raise ValueError("which has an unfinished quote or escape.\nFinish it.") from None
    return text


def _to_interval(value: Any) -> str:
    """`checkpoint.every` as "never", a number of steps in digits, or a duration as it was written."""
    text = to_line(value).lower()
    if text in ("never", "none", "off", "no", "false", "0"):
        return "never"
    if steps := re.fullmatch(r"([+-]?[0-9_.]+)(\s*steps?)?", text):
        return str(whole_number(1)(steps[1]))
    try:
        to_seconds(text)
    except ValueError:
        raise ValueError("which is not an interval.\nWrite steps (500), a duration (15m) or never.") from None
    return text


def _auto_to_none(value: Any) -> Any:
    return None if isinstance(value, str) and value.strip().lower() == "auto" else value


def _to_notifiers(value: Any) -> list[Any]:
    """`notify` as a list of mappings. An entry that is plain text is a URL if it looks like one, else a command."""
    notifiers = []
    for item in to_list(value):
        if isinstance(item, str):
            key = "url" if re.match(r"[\w+.-]+://", item) else "command"
            notifiers.append({key: item})
        else:
            notifiers.append(item)
    return notifiers


Command = Annotated[str | tuple[str, ...], BeforeValidator(_to_command), one_or_many(SCALAR)]


class ResourceAmounts(Section):
    """The resources for which a cluster file can give defaults."""

    nodes: Positive = Field(default=1, description="Nodes in the allocation.")
    gpus_per_node: Count = Field(default=0, description="GPUs on each node.")
    gpu_type: Word | None = Field(default=None, description="The kind of GPU, such as a100.")
    tasks_per_node: Positive | None = Field(
        default=None, description="Ranks on each node. Default: one per GPU, else 1."
    )
    cpus_per_task: Positive | None = Field(default=None, description="CPUs for each copy of the command.")
    memory: Memory | None = Field(default=None, description="Memory on each node, such as 32G. 0 is all of it.")
    time: TimeLimit | None = Field(default=None, description="Each allocation's time limit: 72:15:00, 3-00:15 or 12h.")

    @property
    def ranks_per_node(self) -> int:
        return self.tasks_per_node or self.gpus_per_node or 1


class Resources(ResourceAmounts):
    partition: Words | None = Field(
        default=None, description="A partition of the cluster file or, without one, of SLURM. Or several."
    )


class BatchSection(Section):
    size: Positive | None = Field(default=None, description="What is held at once: samples, seconds, tokens or bins.")
    scope: Choice[Literal["rank", "global"]] = Field(
        default="rank", description="global where the program divides the size among the ranks itself."
    )
    accumulation: Positive = Field(default=1, description="Micro-batches in each optimizer step.")
    min: Positive = Field(default=1, description="The size never shrinks below this.")
    allow_effective_change: Flag = Field(default=True, description="Shrink even where the program can't accumulate.")

    @model_validator(mode="after")
    def _check_min_is_within_size(self) -> "BatchSection":
        if self.size is not None and self.min > self.size:
            raise Mistake("min", f"but batch.size is only {self.size}.\nLower batch.min, or raise batch.size.")
        return self


class ResumeSection(Section):
    glob: Line = Field(description="The program's checkpoints, relative to workdir.")
    args: Annotated[str, BeforeValidator(_to_arguments), one_or_many(SCALAR)] = Field(
        default="", description="Appended to the command when the glob matches."
    )


class CheckpointSection(Section):
    every: Annotated[str, BeforeValidator(_to_interval), WithJsonSchema(SCALAR)] = Field(
        default="15m", description="A duration, a number of steps, or never."
    )
    keep: Positive = Field(default=3, description="How many checkpoints are kept.")
    timeout: Seconds = Field(
        default=120.0, description="Time allowed for a rescue, or for a save before a planned stop."
    )

    @property
    def every_steps(self) -> int | None:
        return int(self.every) if self.every.isdigit() else None

    @property
    def every_seconds(self) -> float | None:
        return None if self.every == "never" or self.every.isdigit() else to_seconds(self.every)


class WatchdogSection(Section):
    step_timeout: Annotated[Seconds | None, BeforeValidator(_auto_to_none), AMOUNT] = Field(
        default=None, description="No progress inside a training step. auto learns it."
    )
    pause_timeout: Seconds = Field(default=900.0, description="Idle between steps: loading data, validating, saving.")
    startup_timeout: Seconds = Field(default=1800.0, description="Idle before the first step.")
    busy_timeout: Seconds = Field(default=14400.0, description="Visibly working, yet no step.")


class RecoverySection(Section):
    via: Choice[Literal["auto", "requeue", "resubmit", "none"]] = Field(
        default="auto", description="How a new attempt starts. none only diagnoses and reports."
    )
    on_hang: Choice[Literal["shrink", "restart"]] = Field(
        default="shrink", description="What to do about a hang that no evidence explains."
    )
    on_nan: Choice[Literal["stop", "report"]] = Field(
        default="stop", description="What to do about weights that are no longer finite."
    )
    check_nodes: Flag = Field(default=True, description="Check each allocation's nodes, and avoid known bad ones.")
    max_retries: Count = Field(default=3, description="Attempts in a row that get no further and change nothing.")
    max_attempts: Positive = Field(default=100, description="Attempts in all.")

    @property
    def stops_on_nan(self) -> bool:
        return self.on_nan == "stop" and self.via != "none"


class Notifier(Section):
    command: Command | None = Field(default=None, repr=False, description="A command to run.")
    url: Line | None = Field(default=None, repr=False, description="An Apprise URL.")
    on: Names[Choice[Literal["recovery", "failure", "end"]]] = Field(
        default=("recovery", "failure", "end"), description="The events to send."
    )

    @model_validator(mode="after")
    def _check_one_target(self) -> "Notifier":
        if (self.command is None) == (self.url is None):
            raise ValueError("which needs exactly one of command and url.\nGive each its own entry in a list.")
        return self


class Job(Section):
    """A clusterrun job file."""

    name: Line = Field(default="job", description="Begins the run's id. Default: the file's stem.")
    command: Command = Field(description="The program. A string runs in bash; a list runs as it is.")
    workdir: Annotated[Path, BeforeValidator(to_line), WithJsonSchema(SCALAR)] = Field(
        default=Path(), description="Where the command runs. Default: the job file's folder."
    )
    snapshot: Flag = Field(
        default=False, description="Every attempt runs the code and configuration as they were at submit."
    )
    setup: BashLines = Field(
        default=(), description="Bash lines, run once in each allocation. The command sees what they set."
    )
    stage: BashLines = Field(default=(), description="Bash lines, run once on each node of each allocation.")
    before: BashLines = Field(default=(), description="Bash lines, run once in the run, before its first attempt.")
    after: BashLines = Field(default=(), description="Bash lines, run once the training has completed.")
    container: ContainerSection | None = Field(default=None, description="The image that the command runs in.")
    env: Variables = Field(default={}, description="Environment variables for the command, as literal values.")
    vars: Variables = Field(default={}, description="Your own placeholders for command and env.")
    launch: Choice[Literal["ranks", "self"]] = Field(
        default="ranks",
        description="ranks: one copy of the command per task. self: one per node, which makes its own ranks.",
    )
    attach: Choice[Literal["auto", "none"]] = Field(
        default="auto",
        description="Whether the integrations with SpeechBrain, Lightning and the Trainer attach unasked.",
    )
    resources: Resources = Field(default_factory=Resources, description="What to ask SLURM for.")
    sbatch: Directives = Field(default={}, description="Any other sbatch directive. null removes one.")
    batch: BatchSection = Field(default_factory=BatchSection, description="The batch, and how it may shrink.")
    resume: ResumeSection | None = Field(default=None, description="For a program that must be told where to resume.")
    checkpoint: CheckpointSection = Field(
        default_factory=CheckpointSection, description="For Loop and the integrations."
    )
    watchdog: WatchdogSection = Field(
        default_factory=WatchdogSection, description="How long the job may go without progress."
    )
    recovery: RecoverySection = Field(default_factory=RecoverySection, description="What happens after a failure.")
    notify: Annotated[tuple[Notifier, ...], BeforeValidator(_to_notifiers)] = Field(
        default=(), description="Whom to tell about a recovery, a failure or the end."
    )
    unsettled: BashLines = Field(
        default=(), description="What `import` could not carry over. The job is refused while any is left."
    )

    @property
    def tasks_per_node(self) -> int:
        """SLURM tasks, each of which runs one copy of the command."""
        return 1 if self.launch == "self" else self.resources.ranks_per_node

    @property
    def world_size(self) -> int:
        """The ranks that the program will have, whoever starts them."""
        return self.resources.nodes * self.resources.ranks_per_node

    @property
    def gpus(self) -> int:
        return self.resources.nodes * self.resources.gpus_per_node

    @property
    def declines_container(self) -> bool:
        """Whether the file says `container: none`, as against leaving the key out."""
        return self.container is None and "container" in self.model_fields_set

    @field_validator("container", mode="before")
    @classmethod
    def _read_none(cls, value: Any) -> Any:
        return None if isinstance(value, str) and value.strip().lower() in ("none", *FALSE_WORDS) else value

    @field_validator("vars")
    @classmethod
    def _check_vars_hide_no_placeholder(cls, variables: dict[str, Text]) -> dict[str, str]:
        for name in variables:
            if name in BUILT_IN and name != "run_id":  # jobs had their own before it was built in, and keep it
                raise Mistake(name, f"but {{{name}}} is a built-in placeholder.\nChoose another name.")
        return variables
