"""`clusterrun import`: converts an sbatch script into a job file, and says what it could not carry over.

The script is read, never run. `spec/sbatch/header.py` reads its directives, and `spec/shell/statements.py` splits its
body. The statement that looks most like training becomes `command`, once `launch_line.py` has taken srun and torchrun
off it; those before it become `setup`. `resources.py` makes `resources`, `launch` and `sbatch` of the rest. Each step
notes what it left out or changed, and the notes end the job file as comments.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clusterrun.errors import BadInput
from clusterrun.importer.launch_line import read_launch_line
from clusterrun.importer.resources import convert_resources
from clusterrun.spec.checks.advice import hides_status_in_pipe
from clusterrun.spec.checks.mistakes import syntax_error
from clusterrun.spec.cluster import Cluster
from clusterrun.spec.plan import make_plan
from clusterrun.spec.reading.documents import Document
from clusterrun.spec.reading.text_files import read_text
from clusterrun.spec.reading.values import CONTROL
from clusterrun.spec.reading.yaml_output import comment, to_yaml
from clusterrun.spec.reading.yaml_text import parse_yaml
from clusterrun.spec.sbatch.header import DIRECTIVE_LIKE, Notes, read_header
from clusterrun.spec.shell.statements import Statement, statement_score, statements_of

# Patterns that behave otherwise in a job than in a plain script: first in `setup`, then there or in the command.
_SETUP_REMARKS = {
    r"(^|[;&|\s])rm\s": "runs again in each new allocation: check that it can't remove checkpoints",
    r"^mkdir\s+(?!-\w*p|--parents)": "will fail, and end the job, once the folder exists: add -p",
    r"\b(MASTER_ADDR|MASTER_PORT|WORLD_SIZE)=": "does not reach the command: clusterrun sets that variable itself",
    r"=.*\$\((srun\b.*hostname|\s*scontrol show hostnames)": "may be needless now, as clusterrun sets MASTER_ADDR",
    r"^alias\s": "has no effect on the command, which runs in another shell",
}
_SCRIPT_REMARKS = {
    r"\$\{?[1-9@*]": "it reads the script's arguments, and a job has none: use `vars`",
    r"\$\{?0\b|BASH_SOURCE": "it uses the script's own path: use paths relative to workdir",
    r"\$\{?SLURM_ARRAY_": "it reads a job array's variables, which will be empty: use `vars` and --sweep",
    r"\$\{?SLURM_JOB_?ID|\$\(date\b": "it uses a value that changes on a restart: keep checkpoints under {run_dir}",
}
_BATCH_OPTION = re.compile(r"(?<!\S)-{0,2}[\w.-]*(?<!eval.)batch[_-]?size[= ][0-9]+")


@dataclass(frozen=True)
class ImportedJob:
    text: str
    notes: tuple[str, ...]


def import_sbatch(path: Path) -> ImportedJob:
    """The job file that does what the script at `path` does. Raises BadInput."""
    notes = Notes()
    script = _read_script(path, notes)
    options = read_header(script, notes)
    statements = statements_of(script)
    code = [statement for statement in statements if not statement.is_comment]
    if wrap := options.pop("wrap", None):
        code.append(Statement(wrap.value or "", wrap.line))
    training = _choose_command(path, code, notes)
    before = code[: code.index(training)]
    after = code[code.index(training) + 1 :]

    launch = read_launch_line(training, notes)
    setup, command = _split_setup(before, launch.command, notes)
    if hides_status_in_pipe(command):
        command = f"set -o pipefail\n{command}"
        notes.add(training.line, "`set -o pipefail` is added, or tee would make a crash look like success.")
    name = options.pop("job-name", None)
    workdir = options.pop("chdir", None)
    style, resources, sbatch = convert_resources(options, launch, "\n".join(setup), training.line, notes)
    for statement in after:
        notes.add(statement.line, f"`{statement.brief}` is left out: nothing runs after the command, except `notify`.")
    _note_pitfalls(before, training, notes)

    job = {
        "name": name.value if name else None,
        "command": command,
        "workdir": workdir.value if workdir else None,
        "setup": setup,
        "launch": style if style != "ranks" else None,
        "resources": resources,
        "sbatch": sbatch,
    }
    body = to_yaml({key: value for key, value in job.items() if value})
    _check_result(path, body, notes)

    comments = [each for each in statements if each.is_comment and not DIRECTIVE_LIKE.match(each.text)]
    kept = [each.text for each in comments if not each.text.startswith("#!")] + [each.text for each in after]
    parts = [comment(f"Imported from {path.name}. Keep it in the folder where you ran sbatch."), body]
    if notes.entries:
        parts.append("\n" + comment("To check:\n" + "\n".join(f"- {note}" for note in notes.in_order())))
    if kept:
        parts.append("\n" + comment("The script's comments, and what followed the command:\n" + "\n".join(kept)))
    return ImportedJob("".join(parts), notes.in_order())


def _read_script(path: Path, notes: Notes) -> str:
    """The script's text, once it is known to be bash that parses."""
    script = read_text(path)
    if found := CONTROL.search(script):
        number = script.count("\n", 0, found.start()) + 1
        raise BadInput(f"{path}:{number}: holds the unprintable character {ord(found[0]):#04x}.\nRemove it.")
    _check_interpreter(path, script, notes)
    if re.search(r"^command:\s", script, re.MULTILINE) and "#SBATCH" not in script:
        raise BadInput(f"{path}: is already a job file.\nRun it with `clusterrun submit {path}`.")
    if not re.search(r"^\s*#(!|SBATCH)", script, re.MULTILINE):
        notes.add(1, "there is neither a `#!` nor an #SBATCH line: is this the right file?")
    if problem := syntax_error(script):
        raise BadInput(f"{path}: bash can't parse it: {problem}.\nCorrect the script, then import it.")
    lines = script.split("\n")
    for index, line in enumerate(lines):
        if re.search(r"\s\\[ \t]+$", line) and not line.lstrip().startswith("#"):
            lines[index] = line.rstrip()
            notes.add(index + 1, "the space after the closing backslash is removed, so that the line goes on.")
    return "\n".join(lines)


def _check_interpreter(path: Path, script: str, notes: Notes) -> None:
    first = script.lstrip().partition("\n")[0].strip()
    if not first.startswith("#!") or DIRECTIVE_LIKE.match(first):
        return
    if not re.search(r"\b(ba|z|k|da)?sh\b", first):
        raise BadInput(f"{path}:1: `{first[:80]}` is not bash.\nWrite the job file by hand: see `clusterrun init`.")
    if not re.search(r"\b(ba)?sh$", first):
        notes.add(1, f"`{first}` is left out: setup runs in plain bash, so source any profile that it needs there.")


def _choose_command(path: Path, code: list[Statement], notes: Notes) -> Statement:
    """The statement that looks most like the training; of equals, the last."""
    scores = {statement: statement_score(statement) for statement in code}
    candidates = [statement for statement in code if scores[statement]]
    if not candidates:
        raise BadInput(f"{path}: no line starts a program.\nImport a script with a line like `srun python train.py`.")
    training = max(reversed(candidates), key=scores.__getitem__)
    for other in candidates:
        if other.line < training.line and scores[other] > 1:
            notes.add(
                other.line, f"`{other.brief}` is in setup, unwatched, as line {training.line} looks like the training."
            )
    return training


def _split_setup(before: list[Statement], command: str, notes: Notes) -> tuple[list[str], str]:
    """The lines of `setup`, and the command. Bash can't export an array, so the command repeats those it uses."""
    setup = []
    arrays = []
    for statement in before:
        array = re.match(r"(?:declare\s+-[aA]\s+)?(\w+)\+?=\(", statement.text)
        if re.match(r"trap\s", statement.text):
            notes.add(statement.line, f"`{statement.brief}` is left out: clusterrun handles signals and requeues.")
        else:
            setup.append(statement.text)
        if array and re.search(rf"\$\{{[#!]?{array[1]}\[", command):
            arrays.append(statement.text)
            notes.add(statement.line, f"the array {array[1]} is repeated in the command, as bash can't export it.")
    if any("SLURM_SUBMIT_DIR" in text for text in (*setup, command)):
        setup.insert(0, "SLURM_SUBMIT_DIR=$PWD")
    return setup, "\n".join([*arrays, command])


def _note_pitfalls(before: list[Statement], training: Statement, notes: Notes) -> None:
    """Notes what is carried over as it is, but may not work as it did."""
    for statement in before:
        for pattern, remark in _SETUP_REMARKS.items():
            if re.search(pattern, statement.text):
                notes.add(statement.line, f"`{statement.brief}` {remark}.")
    for statement in (*before, training):
        for pattern, remark in _SCRIPT_REMARKS.items():
            unquoted = re.sub(r"'[^'\n]*'", "", statement.text)
            if re.search(pattern, unquoted) and not re.match(r"(echo|printf|trap)\s", unquoted):
                notes.add(statement.line, f"{remark}.")
    if option := _BATCH_OPTION.search(training.text):
        notes.add(
            training.line, f"`{option[0]}` is kept. To let it shrink, write {{batch_size}} there and set batch.size."
        )


def _check_result(path: Path, text: str, notes: Notes) -> None:
    """Adds to the notes what `submit` would say of the job file."""
    try:
        data: dict[str, Any] = parse_yaml(text, str(path))[0]
        data.pop("workdir", None)  # the script may be for another machine
        problems = make_plan(Document(path, data), Cluster(), local=False).warnings
    except BadInput as error:
        problems = (str(error),)
    for problem in problems:
        notes.add(0, "in the job file, " + problem.replace(f"{path}: ", "").replace("\n", " "))
