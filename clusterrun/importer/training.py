"""Finds the statement that starts the training, and so divides a script into three parts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from clusterrun.importer import bash
from clusterrun.importer.chores import is_chore, started_by
from clusterrun.importer.findings import Findings, quoted
from clusterrun.spec.shell.bash_text import skeleton
from clusterrun.spec.shell.statements import RANK_MAKERS, ShellWord, Statement, training_score

_SURELY_TRAINS = re.compile(r"(?:^|/)(?:train|training|pretrain|fine_?tune)\.py$")
_MAY_TRAIN = re.compile(r"(?:^|[/.])(?:run_)?(?:train|pretrain|fine_?tun|fit\b|main\b)[^/]*$")
# No chores, as they may do harm when they run twice. But neither is any of them the training.
_UTILITIES = frozenset({
    "aws", "curl", "find", "gsutil", "gunzip", "gzip", "jq", "kill", "mail", "make", "pkill", "rclone", "scp", "sed",
    "shopt", "tensorboard", "wget", "zip",
})  # fmt: skip


@dataclass(frozen=True)
class Parts:
    earlier: list[Statement]
    training: Statement
    later: list[Statement]
    is_tangled: bool = False  # the training could not be taken out of its statement, which is marked


@dataclass(frozen=True)
class Candidate:
    """A command that may be the training."""

    statement: Statement
    words: list[ShellWord]

    @property
    def line(self) -> int:
        return self.statement.line + self.statement.text.count("\n", 0, self.words[0].start)

    @property
    def text(self) -> str:
        return self.statement.text[self.words[0].start : self.words[-1].end]

    @property
    def surely_trains(self) -> bool:
        return any(_SURELY_TRAINS.search(word.text.strip("\"'")) for word in self.words)

    @property
    def may_train(self) -> bool:
        files = re.findall(r"\S+\.(?:py|sh)\b|(?<=\s-m )\S+", self.text)
        has_launcher = re.search(rf"\b({RANK_MAKERS}|deepspeed)\s", self.text)
        return bool(has_launcher) or "train" in self.words[0].text or any(map(_MAY_TRAIN.search, files))

    @property
    def likelihood(self) -> tuple[bool, ...]:
        """The signs of a training, the strongest first."""
        return (
            self.surely_trains,
            self.may_train,
            bash.program_name(self.words[0]) == "srun",
            bool(re.search(r"\bpython|\.py\b", self.text)),
        )


def candidates_in(code: Sequence[Statement]) -> list[Candidate]:
    """The commands that start a program of the user's. The likeliest to train comes first; of equals, the last."""
    found = [
        Candidate(statement, words)
        for statement in code
        for words in bash.commands(statement.text)
        if _is_a_program(words)
    ]
    return sorted(found, key=lambda candidate: candidate.likelihood)[::-1]


def _is_a_program(words: list[ShellWord]) -> bool:
    started = started_by(words)
    if is_chore(words) or bash.program_name(started[0]) in _UTILITIES:
        return False
    is_a_stray_option = started[0].text.startswith("-")  # of a command that a comment has cut short
    return not is_a_stray_option and bool(training_score(started))


def divide(code: Sequence[Statement], findings: Findings) -> Parts | None:
    """None if no statement starts a program."""
    in_functions = [each for each in candidates_in(code) if bash.function_name(each.statement.text)]
    functions = {bash.function_name(statement.text) for statement in code}
    helpers = functions - {bash.function_name(each.statement.text) for each in in_functions}  # they do only chores
    candidates = [
        each for each in candidates_in(code) if each not in in_functions and each.words[0].text not in helpers
    ]
    if not candidates:
        return None
    chosen, *others = candidates
    is_certain = chosen.surely_trains and not any(other.surely_trains or other.may_train for other in others)
    if others and not is_certain:
        findings.mark(
            chosen.line,
            f"{quoted(chosen.text)} is taken for the training, but line {others[0].line} starts a program too. "
            "Only `command` is watched and restarted: check that it holds the right one.",
        )
    index = code.index(chosen.statement)
    own = _divide_statement(chosen, findings)
    later = [*own.later, *code[index + 1 :]]
    training, later = _in_the_foreground(own.training, later, findings)
    return Parts([*code[:index], *own.earlier], training, later, own.is_tangled)


def _divide_statement(chosen: Candidate, findings: Findings) -> Parts:
    """Takes `cd src && python train.py && python score.py` apart."""
    statement = chosen.statement
    text = statement.text
    top_level = skeleton(text)
    joints = list(re.finditer(r"&&|\|\||;", top_level))
    if statement.is_compound or text.startswith("(") or (joints and "<<" in top_level):
        findings.mark(
            chosen.line,
            f"the training runs inside {quoted(text)}, all of which became `command`. Reduce that to the one program "
            "to watch, without srun. For a loop over settings, use `vars` and `submit --sweep`.",
        )
        return Parts([], statement, [], is_tangled=True)

    left = next((joint for joint in reversed(joints) if joint.end() <= chosen.words[0].start), None)
    right = next((joint for joint in joints if joint.start() >= chosen.words[-1].end), None)
    head = text[: left.start()].rstrip(" \t\n\\") if left else ""
    tail = text[right.end() :].lstrip(" \t\n\\") if right else ""
    if right and right[0] == "||" and re.fullmatch(r"exit\b[^;&|]*", skeleton(tail)):
        tail = ""
    elif any(joint and joint[0] == "||" for joint in (left, right)):
        findings.mark(
            chosen.line, "`||` ties the training to another command's failure. Reduce `command` to the training."
        )
        return Parts([], statement, [], is_tangled=True)
    if left and left[0] == "&&":
        if re.search(r"(?<!\S)(\[\[?|test|grep)\s", skeleton(head)):
            findings.mark(
                chosen.line,
                f"the training ran only if {quoted(head)} held. In `setup` that test fails the run, in any "
                "allocation where it does not hold. Remove it, or keep it.",
            )
        head += " || exit"

    start = left.end() if left else 0
    end = right.start() if right else len(text)
    start += len(top_level[start:end]) - len(top_level[start:end].lstrip())  # comments and backslashes too
    training = Statement(text[start:end].rstrip(" \t\n\\"), chosen.line)
    earlier = [Statement(head, statement.line)] if head else []
    later = [Statement(tail, statement.line + text.count("\n", 0, end))] if skeleton(tail).strip() else []
    return Parts(earlier, training, later)


def _in_the_foreground(
    training: Statement, later: list[Statement], findings: Findings
) -> tuple[Statement, list[Statement]]:
    """`PROGRAM &` and then `wait` is the same as `PROGRAM`."""
    top_level = skeleton(training.text).rstrip()
    if not top_level.endswith("&"):
        return training, later
    training = Statement(training.text[: len(top_level) - 1].rstrip(), training.line)
    if later and re.fullmatch(r"wait(\s+\"?\$!\"?)?\s*(#.*)?", later[0].text):
        return training, later[1:]
    findings.mark(
        training.line,
        "the training ran in the background, beside the lines that follow it. Those are now in `after`, which waits "
        "for its end. Check that they can wait.",
    )
    return training, later
