"""Real bash decides whether a value stayed one word of text."""

import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from clusterrun.errors import BadInput
from clusterrun.spec.shell.placeholders import command_argv, fill_text, uses

SHOW = "printf '<%s>'"
AWKWARD = "a  b 'c' \"d\" $(touch ran) `touch ran` $HOME * \\ ; é {v} !"
PLACES = {  # the command, and what it prints for the value V
    "bare": (SHOW + " {v}", "<V>"),
    "part of a word": (SHOW + " --out={v}/x", "<--out=V/x>"),
    "double quotes": (SHOW + ' "a {v} b"', "<a V b>"),
    "single quotes": (SHOW + " 'a {v} $b'", "<a V $b>"),
    "ANSI quotes": (SHOW + r" $'\'{v}\t'", "<'V\t>"),
    "an apostrophe in double quotes": (SHOW + ' "it\'s" {v}', "<it's><V>"),
    "an escaped quote": (SHOW + r" \" {v}", '<"><V>'),
    "a substitution": (f'{SHOW} "$({SHOW} {{v}})"', "<<V>>"),
    "quotes in a substitution": (f"{SHOW} \"$({SHOW} '{{v}}')-{{v}}\"", "<<V>-V>"),
    "backticks": (f'{SHOW} "`{SHOW} {{v}}`"', "<<V>>"),
    "a case in a substitution": (f'{SHOW} "$(case a in a) {SHOW} {{v}};; esac)"', "<<V>>"),
    "a default": (SHOW + ' ${UNSET:-{v}} "${UNSET:-{v}}"', "<V><V>"),
    "after a variable": ("A=1; " + SHOW + " $A{v}", "<1V>"),
    "before a redirection": (SHOW + " {v}>out; cat out", "<V>"),
    "after a comment with a quote": ("# it's\n" + SHOW + " {v}", "<V>"),
    "after a hash in a word": (SHOW + " a#{v}", "<a#V>"),
    "after a shift": (SHOW + " $((1 << 2))\n" + SHOW + " {v}", "<4><V>"),
    "a here-document": ("cat <<END\nit's {v}\nEND\n" + SHOW + " {v}", "it's V\n<V>"),
    "a quoted here-document": ("cat <<'END'\n$x {v}\nEND", "$x V\n"),
    "an assignment": ("A={v} printenv A", "V\n"),
}


def output(argv, folder):
    done = subprocess.run(argv, cwd=folder, capture_output=True, check=True)
    assert not (folder / "ran").exists()
    return done.stdout.decode()


@pytest.mark.parametrize("value", [AWKWARD, "2", ""], ids=["awkward", "plain", "empty"])
@pytest.mark.parametrize("place", PLACES)
def test_a_value_stays_one_word_of_text(tmp_path, place, value):
    command, printed = PLACES[place]
    assert output(command_argv(command, {"v": value}), tmp_path) == printed.replace("V", value)


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.text(alphabet="ab1 \t\n'\"\\$`(){}[]*?!#&|;<>~=,é-", max_size=12))
def test_any_value_stays_text(tmp_path, value):
    argv = command_argv(SHOW + " {v} '{v}' \"{v}\"", {"v": value})
    assert output(argv, tmp_path) == f"<{value}>" * 3


def test_other_braces_are_left_alone(tmp_path):
    argv = command_argv("v=1; " + SHOW + r" ${v} {a,b} {other} \{v} $(({v} * 2))", {"v": "4"})
    assert output(argv, tmp_path) == "<1><a><b><{other}><{v}><8>"
    assert fill_text("${v} {v} {other}", {"v": "{v}"}) == "${v} {v} {other}"


def test_text_in_arithmetic_is_refused():
    with pytest.raises(BadInput, match="arithmetic"):
        command_argv("echo $(({v}))", {"v": "a[$(touch ran)]"})


ENDINGS = [
    "",
    "\n\n",
    " # why",
    "\n# it's over\n",
    ";",
    " \\\n",
    " \\",
    " 2>&1 | tee -a log\n",
    " <<END\n$(:) a\nEND\n",
]


@pytest.mark.parametrize("ending", ENDINGS)
def test_resume_arguments_reach_the_program(tmp_path, ending):
    argv = command_argv(f"cd . &&\n{SHOW} 'a #'{ending}", {"checkpoint": "x y"}, "--from {checkpoint}")
    assert output(argv, tmp_path) == "<a #><--from><x y>"


@pytest.mark.parametrize(("arguments", "printed"), [("-r {checkpoint}", "<-r><x y><z>"), ("", "<z>")])
@pytest.mark.parametrize("command", [SHOW + " {resume_args} z && true", ["printf", "<%s>", "{resume_args}", "z"]])
def test_resume_arguments_go_where_they_are_marked(tmp_path, command, arguments, printed):
    assert output(command_argv(command, {"checkpoint": "x y"}, arguments), tmp_path) == printed


def test_a_list_runs_as_it_is():
    argv = command_argv(["run", "$HOME", "--v={v}"], {"v": AWKWARD}, "--from '{v} 2'")
    assert argv == ["run", "$HOME", f"--v={AWKWARD}", "--from", f"{AWKWARD} 2"]


def test_uses():
    assert uses("x {accumulation}", {}, "accumulation")
    assert uses(["x"], {"A": "{accumulation}"}, "accumulation")
    assert uses("x ${CLUSTERRUN_ACCUMULATION}", {}, "accumulation")
    assert not uses("x ${accumulation} # {accumulation}", {}, "accumulation")


def test_a_worker_can_import_it_cheaply():
    code = "import sys, clusterrun.spec.shell.placeholders; print({'pydantic', 'yaml', 'jinja2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
