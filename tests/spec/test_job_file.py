"""What a job file means, however it was typed or saved; and what a wrong one is told."""

import codecs
import contextlib
import json
import time
from operator import attrgetter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from clusterrun.errors import BadInput
from clusterrun.spec.job import Job
from clusterrun.spec.plan import Plan, load_plan, with_overrides
from clusterrun.spec.reading.validation import keys_of

FULL = """\
name: asr-é
command: python train.py --batch_size {batch_size} --accumulate {accumulation} --lr {lr}
setup:
  - module load 2021
stage: cp -r data /tmp
env: {OMP_NUM_THREADS: 1}
vars: {lr: 1e-3}
resources: {nodes: 2, gpus_per_node: 4, memory: 1.5G, time: 72:15:00}
sbatch: {account: speech, exclusive: true, requeue: no, mem: null, nice: 0}
batch: {size: 32, allow_effective_change: no}
resume: {glob: exp/*.pt, args: "--from {checkpoint}"}
checkpoint: {every: 500}
watchdog: {step_timeout: 0.01ms}
notify: [{url: "ntfy://token@host/topic", on: failure}, {command: [mail, me]}]
"""

READINGS = {  # what is typed, the value's place in the job, the value
    "a snapshot is a flag": ("snapshot: yes", "snapshot", True),
    "a time is not base 60": ("resources: {time: 72:15:00}", "resources.time", "3-00:15:00"),
    "days, hours and minutes": ("resources: {time: 3-00:15}", "resources.time", "3-00:15:00"),
    "days and hours": ("resources: {time: 1-12}", "resources.time", "1-12:00:00"),
    "a bare time is minutes": ("resources: {time: 90}", "resources.time", "01:30:00"),
    "two fields are minutes and seconds": ("resources: {time: 12:30}", "resources.time", "00:12:30"),
    "a time with units": ("resources: {time: 1.5 hours}", "resources.time", "01:30:00"),
    "zero is no limit": ("resources: {time: 0}", "resources.time", "UNLIMITED"),
    "megabytes": ("resources: {memory: 32000M}", "resources.memory", "32000M"),
    "GB is G": ("resources: {memory: 32 GB}", "resources.memory", "32G"),
    "a fraction, which sbatch refuses": ("resources: {memory: 1.5gib}", "resources.memory", "1536M"),
    "a version keeps its zero": ("env: {CUDA: 12.10}", "env", {"CUDA": "12.10"}),
    "no and null are words in env": ("env: {A: no, B: null, C: }", "env", {"A": "no", "B": "null", "C": ""}),
    "env as Compose has it": ("env: [A=1, B=x=y]", "env", {"A": "1", "B": "x=y"}),
    "no is false for a flag": ("batch: {allow_effective_change: No}", "batch.allow_effective_change", False),
    "a leading zero is not octal": ("batch: {size: 010}", "batch.size", 10),
    "none is a route": ("recovery: {via: None}", "recovery.via", "none"),
    "an empty section": ("resources:", "resources.nodes", 1),
    "one setup line needs no list": ("setup: module load a", "setup", ("module load a",)),
    "a bare interval is steps": ("checkpoint: {every: 500}", "checkpoint.every_steps", 500),
    "an interval with a unit": ("checkpoint: {every: 90s}", "checkpoint.every_seconds", 90),
    "no interval": ("checkpoint: {every: never}", "checkpoint.every_seconds", None),
    "auto is learned": ("watchdog: {step_timeout: auto}", "watchdog.step_timeout", None),
    "a bare timeout is seconds": ("watchdog: {step_timeout: 90}", "watchdog.step_timeout", 90),
    "a timeout as a clock": ("watchdog: {busy_timeout: 2:00:00}", "watchdog.busy_timeout", 7200),
    "a placeholder in a list": ("command: [run, {attempt}, null]", "command", ("run", "{attempt}", "null")),
    "a continued line": ("command: python a.py \\\n  --lr 1", "command", "python a.py \\\n--lr 1"),
    "a continued folded line": ("command: >-\n  python a.py \\\n  --lr 1", "command", "python a.py \\\n--lr 1"),
    "a merge": ("env: &e {A: 1, B: 2}\nvars: {<<: *e, B: 3}", "vars", {"A": "1", "B": "3"}),
    "sbatch's spellings": ("sbatch: {-A: x, job_name: y}", "sbatch", {"account": "x", "job-name": "y"}),
    "a list of values": ("sbatch: {mail-type: [END, FAIL]}", "sbatch", {"mail-type": "END,FAIL"}),
    "attach is on unless it is turned off": ("", "attach", "auto"),
    "none is a word, not YAML's null": ("attach: none", "attach", "none"),
    "the name is the file's": ("", "name", "job"),
    "a task for each GPU": ("resources: {nodes: 2, gpus_per_node: 4}", "world_size", 8),
    "one task under self": ("launch: self\nresources: {gpus_per_node: 4}", "tasks_per_node", 1),
    "all ranks under self": ("launch: self\nresources: {gpus_per_node: 4}", "world_size", 4),
}


@pytest.mark.parametrize("reading", READINGS)
def test_reading(desk, reading):
    typed, place, value = READINGS[reading]
    assert attrgetter(place)(desk.plan(typed).job) == value


SAVED = {
    "CRLF": FULL.replace("\n", "\r\n").encode(),
    "CR": FULL.replace("\n", "\r").encode(),
    "a BOM": codecs.BOM_UTF8 + FULL.encode(),
    "UTF-16, as PowerShell redirects": FULL.encode("utf-16"),
    "big-endian UTF-16": f"\ufeff{FULL}".encode("utf-16-be"),
    "no last line end": FULL.rstrip().encode(),
    "document markers": f"---\n{FULL}---\n".encode(),
    "tabs at the ends of lines": FULL.replace("\n", "\t\n").encode(),
    "tabs after colons": FULL.replace("name: ", "name:\t").replace("batch: ", "batch:\t").encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_the_way_a_file_was_saved_changes_nothing(desk, way):
    assert desk.plan(SAVED[way]).job == desk.plan(FULL).job


REFUSALS = {  # the file, then pieces of the message
    "a word for a number": ("resources: {nodes: two}", "job.yaml:2: resources.nodes is 'two'", "like 4"),
    "no nodes": ("resources: {nodes: 0}", "resources.nodes is 0", "from 1"),
    "a thousand or one": ("batch: {size: 1.000}", "batch.size is '1.000'", "plain digits"),
    "a misspelt key": ("resorces: {}", "job.yaml:2: resorces is not a known key", "Did you mean resources?"),
    "a misspelt inner key": ("batch:\n  acumulation: 2", "job.yaml:3: batch.acumulation", "mean accumulation?"),
    "a key at the wrong level": ("nodes: 2", "Did you mean resources.nodes?"),
    "a dotted key": ("resources.nodes: 2", "write `resources: {nodes: ...}`"),
    "a placeholder that starts a value": ("env:\n  OUT: {run_dir}/x", "job.yaml:3", "starts with `{`"),
    "an escape for no character": ('name: "\\U99999999"', "Use single quotes"),
    "SLURM's word for a key": ("resources: {mem: 3G}", "Did you mean memory?"),
    "a directive among resources": ("resources: {account: x}", "write `sbatch: {account: ...}`"),
    "a misspelt choice": ("recovery: {via: requeu}", "recovery.via is 'requeu'", "Did you mean requeue?"),
    "a repeated key": ("batch:\n  size: 1\n  size: 2", "job.yaml:4: batch.size is repeated", "line 3"),
    "a directive under two names": ("sbatch: {A: x, account: y}", "sbatch.account is 'y'", "another spelling"),
    "no command": (b"name: x", "job.yaml: command is not set", "Add `command"),
    "an empty file": (b"", "command is not set"),
    "an empty command": ("command: ' '", "command is ' ', which is empty"),
    "a list of lines": ("command: [cd src, python a.py]", "no program is called 'cd src'", "as a string"),
    "a value for a section": ("batch: 32", "batch is 32", "`batch: {size: ...}`"),
    "a comma in braces": ("sbatch: {mail-type: END,FAIL}", "job.yaml:2: an entry of sbatch", "holds a comma"),
    "a colon in a setup line": ("setup:\n  - echo a: b", "setup.0 is", "Put quotes"),
    "a tab for indentation": ("batch:\n\tsize: 1", "job.yaml:3", "Replace the tab"),
    "non-breaking spaces": ("batch:\n\xa0\xa0size: 1", "non-breaking spaces"),
    "one after a colon": ("name:\xa0x\nlaunch: self", "non-breaking spaces"),
    "one above a gap": ("name:\xa0x\n\n# how\nlaunch: self", "non-breaking spaces on line 2"),
    "a Markdown fence": ("```yaml\ncommand: x\n```", "Remove the ``` lines"),
    "no space after a colon": (b"command:python", "space after each colon"),
    "curly quotes": ("name: \u201cx\u201d", "name is", "straight quotes"),
    "Latin-1": (b"command: x\nname: \xe9", "job.yaml:2", "Save the file as UTF-8"),
    "Latin-1 after a BOM": (codecs.BOM_UTF8 + b"command: x\n\xe9: 1", "job.yaml:2: byte 0xe9"),
    "UTF-32": ("command: x".encode("utf-32"), "Save the file as UTF-8"),
    "a tag": ("name: !!python/object:os.system x", "tags are not supported"),
    "two documents": ("---\ncommand: a\n---\ncommand: b", "job.yaml:4: a second YAML document"),
    "an sbatch script": (b"#!/bin/bash\n#SBATCH -N1\nsrun x", "clusterrun import"),
    "half an hour or 90 seconds": ("resources: {time: 1.5}", "resources.time is '1.5'", "90m"),
    "an unknown unit": ("resources: {memory: 32 gigs}", "resources.memory is '32 gigs'", "32G"),
    "a timeout of zero": ("watchdog: {pause_timeout: 0}", "watchdog.pause_timeout is 0", "above zero"),
    "a size that isn't given": ("command: x {batch_size}", "batch.size is not set", "{batch_size}"),
    "a floor above the size": ("batch: {size: 4, min: 8}", "batch.min is 8", "batch.size is only 4"),
    "a global size left over": ("batch: {size: 10, scope: global}\nresources: {nodes: 4}", "is 10", "like 8"),
    "a var that hides a placeholder": ("vars: {attempt: 1}", "vars.attempt is 1", "built-in"),
    "a bad variable name": ("env: {A-B: 1}", "env.A-B is 1", "name is not valid"),
    "a missing workdir": ("workdir: nowhere", "workdir is 'nowhere'", "is not a folder"),
    "an unset variable in workdir": ("workdir: $NOT_SET_ANYWHERE/x", "$NOT_SET_ANYWHERE is not set"),
    "an open quote in setup": ("setup: echo it's", "setup is", "bash can't parse"),
    "an open quote in after": ("after: echo it's done", "after is", "bash can't parse"),
    "an open here-document in setup": ("setup: cat <<END", "setup is", "bash can't parse"),
    "a checkpoint in the command": ("command: x {checkpoint}", "Move it to resume.args"),
    "resume.args after a subshell": ("command: (x)\nresume: {glob: a, args: b}", "{resume_args}"),
    "resume.args after wait": ("command: x & wait\nresume: {glob: a, args: b}", "{resume_args}"),
    "a reserved directive": ("sbatch: {output: x.log}", "sbatch.output is 'x.log'", "clusterrun logs"),
    "an abbreviation of one": ("sbatch: {chd: /tmp}", "--chdir is reserved"),
    "a letter for one": ("sbatch: {a: 1-4}", "--array is reserved"),
    "a directive of resources": ("sbatch: {time: 10}", "Set resources.time instead"),
    "GPUs by directive": ("sbatch: {gres: 'nvme:9,gpu:2'}", "resources.gpus_per_node"),
    "memory twice": ("sbatch: {mem-per-cpu: 1G}\nresources: {memory: 4G}", "resources.memory is set too"),
    "a line break in a directive": ('sbatch: {comment: "a\\n#SBATCH -H"}', "sbatch.comment is", "several lines"),
    "a carriage return in a command": ('command: "a\\rb"', "unprintable character 0x0d"),
}


@pytest.mark.parametrize("mistake", REFUSALS)
def test_refusal(desk, mistake):
    text, *pieces = REFUSALS[mistake]
    message = desk.refusal(text)
    assert message.startswith("job.yaml")
    assert [piece for piece in pieces if piece not in message] == [], message


def test_a_misspelt_command_is_one_problem(desk):
    assert desk.refusal(b"comand: x") == "job.yaml:1: comand is not a known key.\nDid you mean command?"


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(BadInput, match=r"none\.yaml: can't be read: No such file"):
        load_plan(tmp_path / "none.yaml", [], local=True)


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(15))
TOO_MUCH = {
    "size": ("#" * 300_000, "256 KiB"),
    "nesting": ("a: " + "[" * 100_000, "limit of 20"),
    "values": ("a: [" + "1," * 100_000 + "]", "limit of 5000 values"),
    "aliases": (BOMB, "aliases expand past"),
    "an alias of itself": ("a: &a [*a]", "aliases expand past"),
}


@pytest.mark.parametrize("what", TOO_MUCH)
def test_a_limit_is_stated_and_refused_quickly(desk, what):
    text, limit = TOO_MUCH[what]
    started = time.process_time()
    assert limit in desk.refusal(text)
    assert time.process_time() - started < 2


@pytest.mark.parametrize(
    "text",
    [
        "notify: {url: 'x://SECRET', command: y}",
        "notify: {url: [x://SECRET]}",
        "notify: {url: 'x://SECRET', on: sometimes}",
        "notify: {'x://SECRET': end}",
        "notify: {url: x://SECRET, command: 'open}",
        "notify: {'x://SECRET': a, 'x://SECRET': b}",
        "notify: {'x://SECRET': {a, b}}",
        "notfy: x://SECRET",
        "env:\n  notify: {url: 'x://SECRET'}",
        "recovery:\n  notify: x://SECRET",
    ],
)
def test_a_notifier_is_never_quoted_in_an_error(desk, text):
    assert "SECRET" not in desk.refusal(text)


def test_a_notifier_is_in_no_script_or_repr(desk):
    text = "notify: x://SECRET"
    assert desk.plan(text).job.notify[0].url == "x://SECRET"
    assert "SECRET" not in desk.script(text) + repr(desk.plan(text)) + desk.refusal("", "notify.url x://SECRET")


OVERRIDES = {
    "resources.nodes=3": ("resources.nodes", 3),
    "resources.time=12:00:00": ("resources.time", "12:00:00"),
    "resources.memory=null": ("resources.memory", None),
    "env.OUT={run_dir}/a=b": ("env", {"OMP_NUM_THREADS": "1", "OUT": "{run_dir}/a=b"}),
    "vars.lr=[1, 2]": ("vars", {"lr": "[1, 2]"}),
    "setup=[a, b]": ("setup", ("a", "b")),
    "setup=[ -f a ]": ("setup", ("[ -f a ]",)),
    "command=echo a: b # c": ("command", "echo a: b # c"),
    "batch={size: 8}": ("batch.size", 8),
    "resume=null": ("resume", None),
}


@pytest.mark.parametrize("override", OVERRIDES)
def test_override(desk, override):
    place, value = OVERRIDES[override]
    assert attrgetter(place)(desk.plan(FULL, override).job) == value


@pytest.mark.parametrize("override", ["sbatch.account=other", "sbatch.A=other"])
def test_an_override_replaces_a_directive_however_it_is_spelt(desk, override):
    assert desk.plan("sbatch: {-A: speech}", override).job.sbatch == {"account": "other"}


def test_a_bad_override_is_not_blamed_on_a_line_of_the_file(desk):
    assert desk.refusal(FULL, "resources.nodes=x").startswith("job.yaml (command line): resources.nodes is 'x'")
    assert "Did you mean nodes?" in desk.refusal(FULL, "resources.node=2")
    assert "is not KEY=VALUE" in desk.refusal(FULL, "resources.nodes")
    assert "command has no keys" in desk.refusal(FULL, "command.x=1")


def test_workdir_is_relative_to_the_job_file(desk):
    (desk.folder / "mes données").mkdir()
    assert desk.plan("workdir: mes données").job.workdir == desk.folder / "mes données"


def test_a_stored_plan_reads_back_without_its_files(desk):
    (desk.folder / "t.j2").write_text("")
    cluster = """
    template: t.j2
    policy: {routes: [], max_idle: 1h}
    runs_dir: ~/runs
    signatures: {cause: storage, pattern: LustreError}
    partitions: {a: {slurm_partition: null, gpu_types: [x], srun_args: "-l --comment='-a b'", require: A}}
    """
    plan = desk.plan(FULL, cluster=cluster)
    for file in (desk.job_file, desk.cluster_file, desk.folder / "t.j2"):
        file.unlink()
    assert Plan.model_validate(json.loads(json.dumps(plan.model_dump(mode="json")))) == plan


def test_a_resume_validates_against_the_job_as_it_was_submitted(desk):
    plan = Plan.model_validate(desk.plan(FULL, cluster="limits: {nodes: 2}").model_dump(mode="json"))
    desk.job_file.unlink()
    desk.cluster_file.unlink()
    assert with_overrides(plan, []).job == plan.job
    assert with_overrides(plan, ["batch.size=8"]).job.batch.size == 8
    with pytest.raises(BadInput, match=r"resources\.nodes is 3, but this cluster allows 2"):
        with_overrides(plan, ["resources.nodes=3"])


WORDS = st.sampled_from(["1", "0", "-1", "", "null", "1h", "true", "x y", "{attempt}", "²", "~x", "\0", "9" * 5000])
VALUES = st.recursive(
    WORDS | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(key=st.sampled_from(list(keys_of(Job))), value=VALUES)
def test_any_value_gives_a_plan_that_reads_back_or_a_refusal(desk, key, value):
    for part in reversed(key):
        value = {part: value}
    with contextlib.suppress(BadInput):
        plan = desk.plan(json.dumps({"command": ["x"]} | value))
        assert Plan.model_validate(plan.model_dump(mode="json")) == plan


WARNINGS = {
    "command: x {batch_size}\nbatch: {size: 8}": "a shrink will change the effective batch",
    "command: x {accumulation}\nbatch: {size: 8}": "raise the effective batch",
    "command: x $CLUSTERRUN_BATCH_SIZE\nbatch: {size: 8}": "no {accumulation}",
    "env: {B: '{batch_size}'}\nbatch: {size: 8, allow_effective_change: no}": "the run will stop",
    "command: PYTHONPATH=src python a.py": "overwrites PYTHONPATH",
    "command: [python3, -u, -I, a.py]": "with -I",
    "command: /opt/bin/python -uE a.py": "with -uE",
    "command: python a.py | tee log": "set -o pipefail",
    "command: python a.py; echo done": "Join the commands with `&&`",
    "command: python train.py && python b.py\nresume: {glob: a, args: b}": "Write {resume_args}",
    "command: srun python a.py": "Drop srun",
    "command: torchrun a.py\nresources: {tasks_per_node: 2}": "launch: self",
    "command: A=1 deepspeed --master_port $MASTER_PORT a.py\nresources: {tasks_per_node: 2}": "launch: self",
    "command: deepspeed a.py\nlaunch: self": "--master_port $MASTER_PORT",
    "command: deepspeed a.py\nlaunch: self\nresources: {nodes: 2}": "--no_ssh",
    "command: accelerate launch a.py\nlaunch: self": "--main_process_port $MASTER_PORT",
    "command: accelerate-launch a.py\nlaunch: self\nresources: {nodes: 2, tasks_per_node: 4}": "--num_processes 8",
    "command: x {batchsize}": "Did you mean {batch_size}?",
    "after: decode {runid}": "Did you mean {run_id}?",
    "env: {OUT: $SCRATCH/x}": "Export it in `setup`",
    "vars: {lr: 1}": "vars.lr has no effect",
    "setup: mkdir {run_dir}/x": "only in command, env",
    "sbatch: {acount: x}": "Did you mean account?",
    "sbatch:\n  exclusive:": "`exclusive: true`",
    "resources: {time: 12:00}": "minutes:seconds",
    "resources: {memory: 32}": "megabytes",
    "watchdog: {pause_timeout: 15}": "read as seconds",
}


@pytest.mark.parametrize("text", WARNINGS)
def test_warning(desk, text):
    (warning,) = desk.plan(text).warnings
    assert WARNINGS[text] in warning


@pytest.mark.parametrize(
    "text",
    [
        FULL,
        "command: PYTHONPATH=src:$PYTHONPATH python -u a.py -I -E",
        'command: PYTHONPATH="a b:${PYTHONPATH}" python -m train -S',
        "command: awk '{print}' ${batch_size} {a,b}",
        "command: |\n  x # once {batch_size}",
        "command: torchrun a.py\nlaunch: self\nresources: {gpus_per_node: 2, cpus_per_task: 8}",
        "command: python a.py --deepspeed ds.json --strategy deepspeed --fp16\nresources: {tasks_per_node: 2}",
        "command: accelerate launch --main_process_port $MASTER_PORT a.py\nlaunch: self",
        "sbatch: {container-image: x}",
        "command: set -o pipefail; cd a && python b.py | tee log\nresume: {glob: a, args: b}",
        "command: python a.py && echo done",
        "vars: {data: x, beam: 4}\nbefore: prepare {data} {run_id}\nafter: decode {beam} {run_dir}",
    ],
)
def test_a_sound_job_gets_no_warning(desk, text):
    assert desk.plan(text).warnings == ()


def test_problems_come_in_the_order_of_their_lines(desk):
    refusal = desk.refusal(b"comand: x\nresources:\n  gpus: 2\n  time: soon\n")
    assert [line.split(":")[1] for line in refusal.splitlines() if line.startswith("job.yaml")] == ["1", "3", "4"]
