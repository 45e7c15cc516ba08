import json
import re
import signal
import subprocess
import sys

import pytest

import clusterrun
from clusterrun import api
from clusterrun.cli.views import summary
from clusterrun.cli.views.log_files import start_of_last_lines
from tests.cli.stage import Terminal, count_slurm_calls, hanging_job, paper_run, start_cli, stepper
from tests.support.waiting import until

COLOUR = re.compile(r"\x1b\[[0-9;]*3[0-7]m")


def flat(text):
    return " ".join(text.split())


def test_every_view_tells_a_recovery_that_changed_the_effective_batch(user):
    run = user.submit(local=True, **hanging_job(accumulates=False))
    until(lambda: run.journal().attempts)
    follower = start_cli(user, "logs", run.path, "-f", "--attempt", 1, stdout=subprocess.PIPE, text=True)
    waited = user.cli("wait", run.path).stdout
    assert re.findall(r"attempt (\d) rank 0 batch (\d)", follower.communicate()[0]) == [("1", "8"), ("2", "4")]
    assert follower.returncode == 0

    user.cli("report", run.path, "--output", "page.html")
    views = [user.cli(*words).stdout for words in (["status"], ["status", run.path], ["explain", run.path])]
    views += [waited, user.cli("logs", run.path).stderr, (user.folder / "page.html").read_text()]
    views.append(user.cli("status", run.path, "--watch").stdout)
    for view in views:
        assert "effective batch changed" in flat(view)
        assert "\x1b" not in view
    heading, row = views[0].splitlines()
    assert heading.split() == ["RUN", "STATE", "STEP", "RATE", "LEFT", "BATCH", "ATTEMPTS", "LAST", "EVENT"]
    assert row.split()[1:7] == ["completed", "20", "-", "-", "4x1", "2"]

    for words in (["status"], ["status", run.path], ["explain", run.path]):
        screen = Terminal(user, *words)
        assert screen.finish() == 0
        assert "effective batch changed" in flat(screen.text)
        assert [line for line in screen.text.splitlines() if len(line) > 80 and "/" not in line] == []
    coloured, bare = Terminal(user, "status"), Terminal(user, "status", env={"NO_COLOR": "1"})
    assert (coloured.finish(), bare.finish()) == (0, 0)
    assert COLOUR.search(coloured.raw)
    assert "\x1b" not in bare.raw


def test_a_program_that_is_not_python_stays_unseen(user):
    run = user.submit(local=True, command="until [ -e go ]; do sleep 0.2; done")
    until(lambda: clusterrun.status(run.path).unseen)
    screen = Terminal(user, "wait", run.path)
    screen.expect("no step yet")
    (user.folder / "go").touch()
    assert screen.finish() == 0
    assert "The probe never saw the program" in screen.text
    assert run.status()["unseen"]


def test_logs_open_on_the_culprit(user):
    run = user.submit(
        local=True,
        command=stepper("--fail-on-rank", 1, "--until", "never"),
        resources={"tasks_per_node": 2},
        recovery={"max_retries": 0},
        setup="echo from the setup",
    )
    assert not run.finish("failed")["unseen"]
    assert user.cli("logs", run.path, "-n", 1).stdout.strip().endswith("ValueError: rank 1 is unwell")
    assert "rank 0 batch" in user.cli("logs", run.path, "--rank", 0, "--follow").stdout
    assert "from the setup" in user.cli("logs", run.path, "--job").stdout
    assert "ranks 0 to 1" in user.cli("logs", run.path, "--rank", 2, expect=2).stderr
    assert "--attempt is 9" in user.cli("logs", run.path, "--attempt", 9, expect=2).stderr
    assert "rank 1" in user.cli("status").stdout


@pytest.mark.parametrize(
    "text", [b"", b"a", b"a\n", b"\n\n\n", b"a\nb\nc", b"a\n" + b"b" * 200_000 + b"\nc\n"], ids=len
)
def test_the_last_lines_of_a_log(tmp_path, text):
    (tmp_path / "log").write_bytes(text)
    lines = text.splitlines(keepends=True)
    for count in range(5):
        assert text[start_of_last_lines(tmp_path / "log", count) :] == b"".join(lines[-count:] if count else [])


def test_watching_a_slurm_run_asks_slurm_nothing_and_ctrl_c_detaches(user, slurm, monkeypatch):
    run = user.submit(command=stepper("--until", "go"), resources={"time": "30m", "tasks_per_node": 2})
    run.await_steps()
    calls = count_slurm_calls(user.folder, monkeypatch)
    screen = Terminal(user, "wait", run.path)
    with (user.folder / "lines").open("w") as lines:
        piped = start_cli(user, "wait", run.path, stdout=lines)
    screen.expect(r"step \d+, [\d.]+/s, time limit in \d+m, loss")
    screen.expect(r"RANK +NODE +STEPS +HEARD +MEMORY +PHASE\n0 .*\n1 +127\S+ +\d+ +\S+ ago +\d+M +between steps")
    # By its second line of progress, it has waited for longer than a silent supervisor is trusted.
    until(lambda: (user.folder / "lines").read_text().count("rank 1: between steps, heard") >= 2)
    assert calls.read_text() == ""

    screen.process.send_signal(signal.SIGINT)
    assert screen.finish() == 130
    assert f"clusterrun cancel {run.journal().id}" in screen.text
    assert max(map(len, screen.text.splitlines())) <= 80
    live = run.status()
    assert live["state"] == "running"
    assert live["attempts"][0]["steps"] > 0
    assert [rank["rank"] for rank in live["ranks"]] == [0, 1]
    (user.folder / "go").touch()
    assert piped.wait(180) == 0
    assert "\x1b" not in (user.folder / "lines").read_text()


def test_a_pending_run_shows_slurms_reason(user, slurm):
    run = user.submit(command="true", sbatch={"hold": True})
    assert "JobHeldUser" in user.cli("status").stdout
    screen = Terminal(user, "status", run.path, "--watch")
    screen.expect("JobHeldUser")
    slurm.run("scancel", run.journal().job_id)
    assert screen.finish() == 0
    assert "cancelled" in screen.text


def test_a_thousand_runs_cost_one_call_to_slurm(user, slurm, monkeypatch):
    for number in range(1000):
        paper_run(user.folder, f"paper-{number}", job_id=str(number + 1), ended=number > 20, steps=5)
    calls = count_slurm_calls(user.folder, monkeypatch)
    assert len(user.cli("status").stdout.splitlines()) == 1001
    assert calls.read_text() == "squeue\n"
    screen = Terminal(user, "status")
    screen.finish()
    assert "985 that ended earlier" in screen.text
    assert len(json.loads(user.cli("status", "--json").stdout)) == 1000


def test_the_list_of_all_runs_is_oldest_first_whether_or_not_they_have_ended(user):
    order = ["paper-c", "paper-a", "paper-d", "paper-b"]  # of submission, and not of the alphabet
    for index, run_id in enumerate(order):
        run = paper_run(user.folder, run_id, ended=index % 2 == 1, steps=5)
        created, *rest = run.journal.read_text().splitlines(keepends=True)
        run.journal.write_text("".join([json.dumps(json.loads(created) | {"time": 100 + index}) + "\n", *rest]))

    assert [line.split()[0] for line in user.cli("status").stdout.splitlines()[1:]] == order
    assert [run["id"] for run in json.loads(user.cli("status", "--json").stdout)] == order
    assert [run.id for run in api.statuses()] == order


GLANCES = {
    "to the last step": (
        {"steps": 100, "position": 400, "total_position": 1000, "steps_per_second": 2.0},
        ("400/1000", "2/s", "5m"),
    ),
    "else to the time limit": (
        {"steps": 9, "steps_per_second": 0.01, "allocation_seconds_left": 7210},
        ("9", "36/h", "<2h"),
    ),
    "or not at all": ({}, ("0", "-", "-")),
}


@pytest.mark.parametrize("case", GLANCES)
def test_time_left(tmp_path, case):
    progress, expected = GLANCES[case]
    (run,) = api.recorded(paper_run(tmp_path, "paper-a", **progress).path)
    assert (summary.step(run), summary.rate(run), summary.time_left(run)) == expected


def test_a_stall_outweighs_the_last_event(tmp_path):
    paper_run(tmp_path, "paper-a", steps=100, stalled_seconds=40, quiet_seconds=40, deadline_seconds=60)
    assert summary.last_event(api.recorded("paper")[0], now=2e9) == "no step for 40s; a hang in 20s"


def imports_of(user, *arguments):
    argv = [sys.executable, "-X", "importtime", "-m", "clusterrun", *map(str, arguments)]
    done = subprocess.run(argv, cwd=user.folder, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_commands_import_only_what_they_need(user):
    run = paper_run(user.folder, "paper-a", ended=True).path
    for words in (["--help"], ["status"], ["status", run], ["logs", run]):
        assert not imports_of(user, *words) & {"torch", "yaml", "jinja2", "submitit", "rich.console", "apprise"}
    for words in (["init"], ["submit", "job.yaml", "--dry-run"], ["explain", run], ["report", run], ["init", "m5"]):
        assert "torch" not in imports_of(user, *words)
