"""The program's own frames survive every shortening, and ours never show."""

from clusterrun.cli.views.stack_groups import marked_frames
from clusterrun.probe.stacks.frames import format_stack, parse_stack
from clusterrun.rules.diagnosis.log_text import examine
from clusterrun.rules.diagnosis.signatures import Signatures
from clusterrun.rules.diagnosis.tracebacks import frames_of, shorten

LIBRARY = [(f"/env/lib/python3.11/site-packages/big/layer_{n}.py", n, "call") for n in range(80)]
OURS = ("/dev/shm/clusterrun-ab-1/0/ff/probe/steps/hooks.py", 9, "backward")
OUTERMOST_FIRST = [("/home/a/train.py", 5, "<module>"), *LIBRARY[:40], ("/home/a/net.py", 7, "forward"), OURS]
OUTERMOST_FIRST += LIBRARY[40:]


def test_a_deep_traceback():
    lines = ["Traceback (most recent call last):"]
    for file, line, function in OUTERMOST_FIRST:
        lines += [f'  File "{file}", line {line}, in {function}', "    work()", "    ^^^^^^"]
    stored = examine([*lines, "KeyError: 'wav'"], Signatures()).fault.traceback
    assert frames_of(stored) == [LIBRARY[-1], ("/home/a/net.py", 7, "forward"), OUTERMOST_FIRST[0]]
    assert shorten(stored, 12, mark=True).splitlines() == [
        "Traceback (most recent call last):",
        '> File "/home/a/train.py", line 5, in <module>',
        "    work()",
        "  [40 frames in libraries]",
        '> File "/home/a/net.py", line 7, in forward',
        "    work()",
        "  [39 frames in libraries]",
        f'  File "{LIBRARY[-1][0]}", line 79, in call',
        "    work()",
        "KeyError: 'wav'",
    ]


def test_a_deep_stack():
    stored = format_stack(OUTERMOST_FIRST[::-1])
    assert OURS not in parse_stack(stored)
    expected = ["  big/layer_79.py:79 in call", "> /home/a/net.py:7 in forward", "> /home/a/train.py:5 in <module>"]
    assert marked_frames(stored, most_own=3) == expected


def test_a_program_that_is_itself_installed():
    stack = [("/env/lib/python3.11/site-packages/torch/nn/module.py", 1, "call"), LIBRARY[3]]
    assert marked_frames(format_stack(stack)) == ["  torch/nn/module.py:1 in call", "> big/layer_3.py:3 in call"]
