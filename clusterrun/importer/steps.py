"""Places the lines around the training in `setup`, `before` and `after`, and marks those that fit none of them.

The script ran each line once, in one shell. A job runs `setup` in every allocation, in the shell whose variables the
command inherits. It runs `before` and `after` once, each in a shell of its own.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from clusterrun.importer import bash
from clusterrun.importer.chores import CHANGE_THE_SHELL, is_chore
from clusterrun.importer.findings import Findings, quoted
from clusterrun.importer.shell_options import options_after
from clusterrun.importer.training import Parts
from clusterrun.spec.shell.bash_text import skeleton
from clusterrun.spec.shell.statements import Statement

_MANAGES_JOBS = re.compile(r"(?<![\w.-])(sbatch|salloc|scancel|scontrol\s+(?:requeue\w*|update|hold))(?![\w./-])")
_SRUN = re.compile(r"(?<![\w.-])srun\s[^;&|\n]*")
_OF_ONE_ALLOCATION = re.compile(r"TMP|/tmp\b|/dev/shm\b|LOCAL|/local\b|SLURM_JOB_?ID|mktemp")
_FAILS_IF_IT_EXISTS = re.compile(r"\bmkdir\s(?!.*(-\w*p|--parents))|\bln\s(?!.*(-\w*f|--force))")
_ENDS_THE_SCRIPT = re.compile(r"(exit(\s+(0|\$\?))?|wait|(conda |source )?deactivate|module purge)[\s;]*")


@dataclass(frozen=True)
class Steps:
    setup: list[Statement]
    before: list[Statement]
    after: list[Statement]


def place(parts: Parts, functions: Collection[str], keeps_tasks: bool, findings: Findings) -> Steps:
    """`keeps_tasks` says that the job asks for the script's own tasks, so that a bare `srun` starts as many."""
    earlier = [each for each in parts.earlier if not _is_left_out(each, findings)]
    after = [each for each in parts.later if not _is_left_out(each, findings)]
    if all(bash.only_prints(each.text) or _ENDS_THE_SCRIPT.fullmatch(skeleton(each.text)) for each in after):
        after = []

    start = _start_of_before(earlier, functions)
    steps = Steps(earlier[:start], earlier[start:], after)
    for statement in _run_by_setup(steps.setup):
        if problem := _problem_in_setup(statement, functions, keeps_tasks):
            findings.mark(statement.line, problem)
    _check_what_exists_next_time(steps.setup, findings)
    local = _variables_of_one_allocation(earlier)
    for statement in steps.after:
        if problem := _problem_in_after(statement, functions, local):
            findings.mark(statement.line, f"{quoted(statement.text)} is in `after`, {problem}")
    return steps


def _is_left_out(statement: Statement, findings: Findings) -> bool:
    """Whether the statement does what only clusterrun may do in a run. If so, it is marked."""
    text = statement.text
    if bash.function_name(text):
        return False  # the script's other lines may call it
    if re.match(r"trap\s", text):
        reason = "clusterrun handles signals and requeues itself. Put any work that it did at the end in `after`."
    elif found := _MANAGES_JOBS.search(bash.unquoted(text)):
        reason = (
            f"its `{found[1]}` would act on jobs behind clusterrun's back. A run goes on after a time limit by "
            "itself, and `submit --after` chains two runs. Add back whatever else these lines did."
        )
    else:
        return False
    findings.mark(statement.line, f"{quoted(text)} is left out: {reason}")
    return True


def _run_by_setup(setup: Sequence[Statement]) -> list[Statement]:
    """All of `setup` but the functions that none of it calls."""
    found = [statement for statement in setup if not bash.function_name(statement.text)]
    for caller in found:  # the list grows by the functions that these call
        words = re.findall(r"[\w:-]+", bash.unquoted(caller.text))
        found += [each for each in setup if bash.function_name(each.text) in words and each not in found]
    return found


def _start_of_before(earlier: Sequence[Statement], functions: Collection[str]) -> int:
    """`before` begins with the first line that is no chore, if all from there on can leave the script's shell."""
    for index, statement in enumerate(earlier):
        if not bash.function_name(statement.text) and _first_program(statement, functions):
            rest = earlier[index:]
            local = _variables_of_one_allocation(earlier[:index])
            return index if all(_can_run_once(each, functions, local) for each in rest) else len(earlier)
    return len(earlier)


def _first_program(statement: Statement, functions: Collection[str]) -> str | None:
    """The statement's first command that is no chore. A function is judged where it is defined."""
    for words in bash.commands(statement.text):
        if words[0].text not in functions and not is_chore(words):
            return statement.text[words[0].start : words[-1].end]
    return None


def _variables_of_one_allocation(code: Sequence[Statement]) -> set[str]:
    """Those that seem to name a node's own disk, which the next allocation doesn't share. `cd` makes PWD one."""
    texts = [re.sub(r"^(cd|pushd)\s+", "PWD=", statement.text) for statement in code]
    return bash.variables_made_from(_OF_ONE_ALLOCATION, texts)


def _uses_one_allocation(text: str, local: set[str]) -> bool:
    return bool(_OF_ONE_ALLOCATION.search(text) or local.intersection(["PWD", *bash.read_variables(text)]))


def _can_run_once(statement: Statement, functions: Collection[str], local: set[str]) -> bool:
    text = statement.text
    programs = {words[0].text for words in bash.commands(text)}
    needs_the_shell = (
        statement.is_compound
        or not programs
        or not programs.isdisjoint({*CHANGE_THE_SHELL, *functions, "shopt", "wait"})
        or re.search(r"(^|[;&|]\s*)\w+\+?=\S*\s*($|[;&|])|(?<![&>|])&(?![&>])|^exec\s", skeleton(text))
    )
    needs_the_allocation = _SRUN.search(bash.unquoted(text)) or _uses_one_allocation(text, local)
    return not needs_the_shell and not needs_the_allocation


def _problem_in_setup(statement: Statement, functions: Collection[str], keeps_tasks: bool) -> str | None:
    text = statement.text
    code = bash.unquoted(text)
    if found := _MANAGES_JOBS.search(code):
        return f"{quoted(text)} holds `{found[1]}`, which would act on jobs behind clusterrun's back. Remove that."
    if re.search(r"\bshopt\s|\bset\s+(-\w*f|-o\s+noglob)|(^|[;\n]|export)\s*IFS=\S*\s*($|[;\n])", code):
        return f"{quoted(text)} changes how bash reads words, but not in `command`. Repeat it there if it matters."
    if re.search(r"(^|[;&\n])\s*exec\s+\d*&?[<>]", code):
        return f"{quoted(text)} does not redirect the command, whose output `clusterrun logs` shows. Remove it."
    if re.search(r"\bexit\s+0\b", code):
        return f"{quoted(text)} can end the script as a success, but a run that ends in `setup` has failed. Remove it."
    substituted = re.search(r"(?<=\$\()(rm\s|mv\s|[^()]*\.py\b)[^()]*", text)
    if program := _first_program(statement, functions) or (substituted and substituted[0]):
        return (
            f"{quoted(program)} is in `setup`, which runs again, unwatched, in each new allocation. Check that it "
            "may. If it must run only once, move it to `before`."
        )
    for srun in _SRUN.findall(code):
        if not keeps_tasks and not re.search(r"\s(-n\s*\S|--ntasks[= ])", srun):
            return f"{quoted(text)} would start another number of tasks in the job. Give its srun `--ntasks`."
    return None


def _check_what_exists_next_time(setup: Sequence[Statement], findings: Findings) -> None:
    """A plain `mkdir` or `ln` fails in the second allocation. That matters where a failure ends the script."""
    for index, statement in enumerate(setup):
        found = _FAILS_IF_IT_EXISTS.search(bash.unquoted(statement.text))
        if not found or statement.is_compound or _OF_ONE_ALLOCATION.search(statement.text):
            continue
        ends_on_failure = "errexit" in options_after(setup[:index]) and "||" not in statement.text
        if ends_on_failure or re.search(r"\|\|\s*exit\b", statement.text):
            option = "-p" if found[0].startswith("mkdir") else "-fn"
            findings.mark(
                statement.line,
                f"{quoted(statement.text)} will fail in the run's next allocation, and end it. Add `{option}`.",
            )


def _problem_in_after(statement: Statement, functions: Collection[str], local: set[str]) -> str | None:
    text = statement.text
    if _ENDS_THE_SCRIPT.fullmatch(skeleton(text)) or bash.only_prints(text):
        return None
    if text.startswith("-"):
        return "as the script's command ended above it, at a comment or a missing backslash. Move it, or remove it."
    if re.search(r"\$[?!]|PIPESTATUS", bash.expanded(text)):
        return "which runs only once the training has completed, and can't see its status or process. Rewrite it."
    if _SRUN.search(bash.unquoted(text)) or _MANAGES_JOBS.search(bash.unquoted(text)):
        return "which is one task on the first node. Give srun its own `--nodes` and `--ntasks`, or drop it."
    programs = {words[0].text for words in bash.commands(text)}
    if not programs.isdisjoint(functions):
        return "which runs in another shell than the one that defined the function. Write its lines out."
    if programs & {"cp", "mv", "rsync", "tar"} and _uses_one_allocation(text, local):
        return (
            "which runs only once the training has completed. What an earlier allocation left on its node's disk is "
            "lost by then. Have the program save to shared storage."
        )
    return None
