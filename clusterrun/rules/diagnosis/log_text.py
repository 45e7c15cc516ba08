"""Finds what went wrong in the last lines of a log: tracebacks, and lines with a known signature."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from clusterrun.records.causes import Cause
from clusterrun.rules.diagnosis.signatures import Meaning, Sign, Signatures
from clusterrun.rules.diagnosis.tracebacks import shorten

_LINE_CHARACTERS = 1200
_TRACEBACK_LINES = 60
_WARNINGS_WITHIN_LINES = 40  # of the fault
_MOST_WARNINGS = 3
_WARNING_CHARACTERS = 300

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_RANK_PREFIX = re.compile(r"\[rank(\d+)\]: ?")
_BLAMED_CHILD = re.compile(r"[Pp]rocess (\d+) terminated with|failed \(exitcode: -?\d+\) local_rank: (\d+)")
_HEADER = "Traceback (most recent call last)"
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_FRAME_STARTS = (" ", "\t", "│", "╰", "╭", "|", "+")
_FRAME_FILE = re.compile(r"([\w.-]+\.py)\b")
_WARNING = re.compile(r"\w*Warning: |\bWARN(ING)?\b|^\W*[Ww]arning\b|\[W\d* ")
# What torch and launchers say of any failure.
_AFTERMATH = re.compile(r"destroy_process_group\(\) was not called|closing signal|leaked \w+ objects|OMP_NUM_THREADS")
OOMS = (Cause.OUT_OF_MEMORY, Sign.CAUGHT_OOM)
_INNOCENT = (Sign.VICTIM, Sign.TIMEOUT, Sign.RELAYED)


@dataclass(frozen=True)
class Incident:
    meaning: Meaning
    line: str
    traceback: str = ""
    rank: int | None = None  # where the text says so


@dataclass(frozen=True)
class LogDigest:
    incidents: tuple[Incident, ...] = ()  # since the last progress, oldest first
    earlier_ooms: tuple[Incident, ...] = ()
    last_lines: str = ""
    blamed_child: int | None = None  # a launcher's word on which of its own ranks failed
    warnings: tuple[str, ...] = ()  # the last ones before the first incident

    @property
    def fault(self) -> Incident | None:
        """The last thing that went wrong here, as opposed to on a peer."""
        faults = [i for i in self.incidents if i.meaning not in (*_INNOCENT, Sign.CAUGHT_OOM)]
        return faults[-1] if faults else None

    @property
    def complaint(self) -> Incident | None:
        """What this rank said as a victim; a timeout first, as it is more telling."""
        return self.last(Sign.TIMEOUT) or self.last(Sign.VICTIM)

    @property
    def last_words(self) -> str:
        """The last line, but for what torch and launchers say after any failure."""
        return next((line for line in reversed(self.last_lines.split("\n")) if not _AFTERMATH.search(line)), "")

    def last(self, *meanings: Meaning) -> Incident | None:
        return next((incident for incident in reversed(self.incidents) if incident.meaning in meanings), None)


def clean_lines(raw: bytes) -> list[str]:
    lines = re.split(r"\r\n|[\r\n]", raw.decode(errors="replace"))
    half = _LINE_CHARACTERS // 2  # an error often follows a progress bar on its line
    short = (line if len(line) <= _LINE_CHARACTERS else f"{line[:half]} ... {line[-half:]}" for line in lines)
    return [_ESCAPES.sub("", line).rstrip() for line in short]


def examine(lines: Sequence[str], signatures: Signatures, earlier: Sequence[str] = ()) -> LogDigest:
    # Under a launcher, ranks print into one log at once. Their prefixes sort that out.
    streams: dict[int | None, list[tuple[int, str]]] = {}
    for number, line in enumerate(lines):
        prefix = _RANK_PREFIX.search(line)
        streams.setdefault(int(prefix[1]) if prefix else None, []).append(
            (number, line[prefix.end() :] if prefix else line)
        )
    found = [pair for rank, stream in streams.items() for pair in _incidents(stream, rank, signatures)]
    incidents = tuple(incident for _, incident in sorted(found, key=lambda pair: pair[0]))
    ooms = [line for line in earlier if "emory" in line or "OOM" in line][-20:]
    blamed = next(filter(None, map(_BLAMED_CHILD.search, lines)), None)
    return LogDigest(
        incidents,
        tuple(Incident(m, line) for line in ooms if (m := signatures.meaning(line)) in OOMS and m),
        "\n".join([line for line in lines if line][-10:]),
        int(blamed[1] or blamed[2]) if blamed else None,
        _last_warnings([*earlier, *lines[: min((number for number, _ in found), default=len(lines))]]),
    )


def _last_warnings(lines: Sequence[str]) -> tuple[str, ...]:
    """The frames of a traceback are indented, and don't count as distance from the fault."""
    latest = [line for line in lines[-20 * _WARNINGS_WITHIN_LINES :] if _RANK_PREFIX.sub("", line)[:1].strip()]
    found = [line for line in latest[-_WARNINGS_WITHIN_LINES:] if _WARNING.search(line) and not _AFTERMATH.search(line)]
    return tuple(dict.fromkeys(map(_shortened, reversed(found))))[:_MOST_WARNINGS][::-1]


def _shortened(warning: str) -> str:
    """A long line loses what comes before the warning, such as a path or a progress bar, and then its end."""
    begins = _WARNING.search(warning)
    if not begins or len(warning) <= _WARNING_CHARACTERS:
        return warning
    words = warning[begins.start() :]
    return words if len(words) <= _WARNING_CHARACTERS else f"{words[:_WARNING_CHARACTERS].rstrip()}..."


def _incidents(
    stream: list[tuple[int, str]], rank: int | None, signatures: Signatures
) -> Iterator[tuple[int, Incident]]:
    lines = [line for _, line in stream]
    index = 0
    while index < len(lines):
        if _HEADER in lines[index]:
            end, incident = _read_chain(lines, index, rank, signatures)
            # Python prints these while it exits, after whatever really went wrong.
            if incident and not any(line.startswith("Exception ignored") for line in lines[max(0, index - 1) : index]):
                yield stream[end - 1][0], incident
            index = end
            continue
        meaning = signatures.meaning(lines[index]) if len(lines[index]) > 8 else None
        if meaning and meaning is not Sign.BENIGN:
            yield stream[index][0], Incident(meaning, lines[index].strip(), rank=rank)
        index += 1


def _read_chain(lines: list[str], start: int, rank: int | None, signatures: Signatures) -> tuple[int, Incident | None]:
    """One traceback and those chained to it, judged by the most telling of their exceptions."""
    links: list[tuple[Meaning, str]] = []
    index = start
    while True:
        frames_begin = index = index + 1
        while index < len(lines) and (not lines[index] or lines[index].startswith(_FRAME_STARTS)):
            index += 1
        if index == len(lines):
            break  # still being written
        files = " ".join(_FRAME_FILE.findall(" ".join(lines[frames_begin:index]))[-4:])
        message = [lines[index]]
        for line in lines[index + 1 : index + 4]:  # rich wraps long messages
            if not line or _HEADER in line:
                break
            message.append(line)
        texts = (f"{files} {message[0]}", f"{files} {' '.join(message)}")
        meaning = signatures.meaning(texts[0]) or signatures.meaning(texts[1])
        if meaning is Sign.CAUGHT_OOM:
            meaning = Cause.OUT_OF_MEMORY
        # A parent that only passes on its child's traceback has nothing to say itself.
        if not re.search(r"ProcessRaisedException|Caught \w+ in (DataLoader|replica)", message[0]):
            links.append((meaning if meaning and meaning is not Sign.BENIGN else Cause.ERROR, message[0].strip()))
        index += 1
        ahead = lines[index : index + 12]
        header = next((n for n, line in enumerate(ahead) if _HEADER in line), None)
        if header is None or not any(line.startswith(_CHAINED) for line in ahead[:header]):
            break
        index += header
    if not links:
        return index, None
    meaning, line = min(reversed(links), key=lambda link: (link[0] in _INNOCENT, link[0] is Cause.ERROR))
    if links[0][0] in _INNOCENT and meaning is Cause.ERROR:  # a clean-up that failed because a peer had gone
        meaning, line = links[0]
    return index, Incident(meaning, line, shorten("\n".join(lines[start:index]), _TRACEBACK_LINES), rank)
