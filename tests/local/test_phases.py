"""`before`, `after` and `submit --after`, with real processes on this machine."""

import signal

from tests.support.user import DONE, program, story
from tests.support.waiting import until

HANGS_ONCE = {
    "command": program("beating", "--steps 6 --hang-at 3 --fits 4"),
    "batch": {"size": 8},
    "watchdog": {"step_timeout": "1s"},
}


def phases(status):
    return [(phase["name"], phase["failure"]) for phase in status["phases"]]


def made(user):
    return (user.folder / "made").read_text().splitlines()


def test_each_runs_once_however_many_ranks_and_attempts_there_are(user):
    lines = {
        "setup": ["FROM_SETUP=yes", 'echo "setup $CLUSTERRUN_RUN_ID" >> made'],
        "before": ['echo "before {run_id} {word} $FROM_SETUP $WORD ${RANK-none}" >> made', "echo preparing"],
        "after": ['echo "after $CLUSTERRUN_RUN_ID" >> made', "echo decoding"],
    }
    values = {"vars": {"word": "it's $5"}, "env": {"WORD": "{word}"}}
    run = user.submit(local=True, resources={"tasks_per_node": 2}, **HANGS_ONCE, **lines, **values)
    status = run.finish("completed")

    name = status["id"]
    assert made(user) == [f"setup {name}", f"before {name} it's $5 yes it's $5 none", f"after {name}"]
    assert (len(status["attempts"]), phases(status)) == (2, [("before", None), ("after", None)])
    assert user.cli("logs", run.path, "--before").stdout == "preparing\n"
    assert user.cli("logs", run.path, "--after").stdout == "decoding\n"
    for view in ("status", "explain"):
        assert run.shows("Before: completed", view) and run.shows("After: completed", view), view
    assert run.shows("`before` completed", "report") and run.shows("`after` completed", "report")


def test_when_after_fails_resume_repeats_it_and_not_the_training(user):
    job = {"before": ["echo before >> made"], "command": "echo training >> made"}
    run = user.submit(local=True, **job, after=["cat mended", "echo after >> made"])
    status = run.finish("failed")
    assert story(status) == [DONE] and "an `after` line failed with status 1" in status["reason"]
    assert "mended: No such file" in user.cli("logs", run.path).stdout
    assert run.shows("To repeat only `after`", "explain")

    user.cli("resume", run.path, "after=[echo after >> made]")
    status = run.finish("completed")
    assert made(user) == ["before", "training", "after"]
    assert [failure is None for _, failure in phases(status)] == [True, False, True]


def test_when_before_fails_nothing_trains_until_it_has_been_repeated(user):
    run = user.submit(local=True, before=["test -e mended"], command="echo training >> made")
    assert run.finish("failed")["attempts"] == []
    (user.folder / "mended").touch()
    user.cli("resume", run.path)
    run.finish("completed")
    assert made(user) == ["training"]


def test_after_does_not_follow_a_training_that_failed(user):
    assert user.submit(local=True, command="false", after=["true"]).finish("failed")["phases"] == []


def test_after_gets_the_newest_checkpoint(user):
    resume = {"glob": "epoch-*.pt", "args": ""}
    run = user.submit(
        local=True, command="touch epoch-9.pt epoch-10.pt", resume=resume, after=["echo {checkpoint} > made"]
    )
    run.finish("completed")
    assert made(user) == [str(user.folder / "epoch-10.pt")]


def test_a_long_and_silent_phase_is_no_hang_and_cancel_ends_it(user):
    timeouts = dict.fromkeys(("step_timeout", "pause_timeout", "startup_timeout", "busy_timeout"), "1s")
    run = user.submit(local=True, command="true", before=["sleep 3; touch slept; sleep 1000"], watchdog=timeouts)
    until((user.folder / "slept").exists)
    assert "in `before`" in user.cli("status").stdout
    user.cli("cancel", run.path)
    assert run.finish("cancelled")["attempts"] == []


def test_a_phase_that_exits_with_0_when_it_is_told_to_stop_has_not_completed(user):
    polite = "import signal, sys; signal.signal(15, lambda *_: sys.exit()); open('ready', 'w'); signal.pause()"
    run = user.submit(local=True, command="true", before=[f'python -c "{polite}"'])
    until((user.folder / "ready").exists)
    for process in [process for process in run.processes() if "signal.pause" in " ".join(process.cmdline())]:
        process.send_signal(signal.SIGTERM)
    assert run.finish("failed")["attempts"] == []


def test_a_supervisor_that_is_killed_in_a_phase_never_leaves_two_of_it(user):
    line = "flock --nonblock held sh -c 'echo >> made; test $(wc -l < made) = 2 || sleep 1000'"
    run = user.submit(local=True, command="true", after=[line])
    until((user.folder / "made").exists)
    run.supervisor().kill()
    status = run.finish("completed")
    assert (story(status), phases(status)) == ([DONE], [("after", "its end was not seen"), ("after", None)])


def test_a_run_waits_for_another_before_its_setup(user):
    first = user.submit(local=True, command=program("beating"), after=["echo first >> made"])
    second = user.submit("--after", first.path, local=True, setup=["echo second >> made"], command="true")
    waiting = second.status()
    assert (waiting["state"], waiting["waits_for"]) == ("pending", first.status()["id"])
    (user.folder / "finish").touch()
    second.finish("completed")
    assert made(user) == ["first", "second"]


def test_a_run_that_waits_in_vain_ends_with_the_reason_and_can_wait_again(user):
    first = user.submit(local=True, command="until test -e finish; do sleep 0.1; done; test -e mended")
    second = user.submit("--after", first.path, local=True, command="true")
    (user.folder / "finish").touch()
    assert f"the run that it waits for, {first.finish('failed')['id']}, failed" in second.finish("failed")["reason"]
    assert "Resume it first" in " ".join(user.cli("resume", second.path, expect=2).stderr.split())

    (user.folder / "mended").touch()
    user.cli("resume", first.path)
    user.cli("resume", second.path)
    second.finish("completed")
