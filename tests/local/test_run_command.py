"""`clusterrun run` outside SLURM: with --local, and the mistakes of a first try."""

import signal
import subprocess

import pytest

from tests.support.own_script import runs_of
from tests.support.user import program
from tests.support.waiting import until


def test_the_words_of_the_command_reach_the_program_as_they_are(user):
    words = ["a b", "$HOME", "it's", "*", "", "--local", "key=value", "--", "{other}", "${run_dir}", "é"]
    done = user.cli("run", "--local", "--", "printf", "[%s]\\n", *words)
    assert done.stdout.splitlines() == [f"[{word}]" for word in words]
    assert "completed" in done.stderr


def test_all_output_is_passed_on_also_a_last_line_without_an_end(user):
    code = "import sys; [print(n) for n in range(50_000)]; print('x' * 200_000); sys.stdout.write('end')"
    done = user.cli("run", "--local", "--", "python", "-c", code)
    assert done.stdout.splitlines() == [*map(str, range(50_000)), "x" * 200_000, "end"]


def test_a_job_file_and_overrides_and_the_phases_output(user):
    job = user.job_file(command="echo {word}", vars={"word": "old"}, before=["echo one"], after=["echo three"])
    assert user.cli("run", job, "vars.word=two", "--local").stdout.split() == ["one", "two", "three"]
    assert user.cli("run", job, "--local", "--", "echo", "{word}").stdout.split() == ["one", "old", "three"]


def test_a_failure_is_status_1(user):
    done = user.cli("run", "--local", "--", "python", "-c", "raise ValueError('unwell')", expect=1)
    assert "ValueError: unwell" in done.stdout and "clusterrun explain" in done.stderr


def test_ctrl_c_cancels(user):
    argv = ["clusterrun", "run", "--local", "--", *program("beating").split()]
    with subprocess.Popen(argv, cwd=user.folder, stdout=subprocess.DEVNULL) as command:
        (run,) = until(lambda: runs_of(user))
        run.await_steps()
        command.send_signal(signal.SIGINT)
    assert command.returncode == 130
    run.finish("cancelled")


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("-- python train.py", "Add --local"),
        ("--local python train.py", "clusterrun run -- python train.py"),
        ("--local -- train.py", "`-- python train.py`"),
        ("--local -- SEED=1 python train.py", "Put it before `clusterrun run`"),
        ("--local", "no command to run"),
        ("--local batch.sise=8 -- true", "Did you mean size?"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(user, arguments, remedy):
    done = user.cli("run", *arguments.split(), expect=2)
    assert remedy in " ".join(done.stderr.split())
    assert not list(user.folder.iterdir())
