import http.server
import json
import threading

import psutil
import pytest

from clusterrun.notify import sender
from clusterrun.runs.layout import RunDir
from clusterrun.runs.plans import read_plan
from tests.cli.stage import hanging_job, stepper
from tests.support.waiting import until

RECORD = 'echo "$CLUSTERRUN_EVENT $CLUSTERRUN_STATE" >> told'
SECRET = "hunter2-token"


def told(user, name="told"):
    path = user.folder / name
    return path.read_text().splitlines() if path.exists() else []


@pytest.fixture
def inbox():
    """A web hook on this machine."""
    messages = []

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port, messages
        server.shutdown()


def test_a_stuck_or_broken_notifier_delays_nothing_and_no_secret_gets_out(user, inbox):
    port, messages = inbox
    stuck = {"command": "until [ -e release ]; do sleep 0.2; done; touch released", "on": "recovery"}
    broken = {"command": f"echo {SECRET}; echo {SECRET} >&2; exit 3", "on": "end"}
    mail = {"command": ["sh", "-c", "cat >> mail"], "on": "recovery"}
    hook = {"url": f"json://127.0.0.1:{port}/{SECRET}/${{ROOM}}", "on": "end"}
    notify = [RECORD, stuck, broken, mail, hook]
    run = user.submit(local=True, notify=notify, setup="export ROOM=lab", **hanging_job())
    until(lambda: run.journal().state.final)
    assert not (user.folder / "released").exists()
    (user.folder / "release").touch()
    run.finish("completed")

    assert told(user) == ["recovery running", "recovery running", "end completed"]
    shrink, start = (user.folder / "mail").read_text().split("More: ")[:2]
    assert "batch 8 x 1 -> 4 x 2" in shrink
    assert "Attempt 2 started over from nothing" in start
    ((path, message),) = messages
    assert (path, message["title"], message["type"]) == (f"/{SECRET}/lab", f"{run.journal().id} completed", "success")
    assert "Notifier 3 (a command) failed with exit status 3." in run.explain()

    user.cli("report", run.path, "-o", run.path / "page.html")
    holders = [path for path in run.path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
    assert holders == [run.dir.plan]
    assert run.dir.plan.stat().st_mode & 0o077 == 0
    assert SECRET not in json.dumps(run.status()) + run.explain()


def test_a_slow_notice_is_not_overtaken_by_the_next(user):
    slow_at_first = f"[ -e begun ] || {{ touch begun; sleep 2; }}; {RECORD}"
    run = user.submit(local=True, notify=slow_at_first, **hanging_job())
    run.finish("completed")
    assert told(user) == ["recovery running", "recovery running", "end completed"]


def test_a_failure_is_told_once_and_again_after_a_resume(user):
    job = user.job_file(command="exit 4", recovery={"max_retries": 0})
    user.cli("submit", job, "--local", "--wait", "--run-dir", "run", f"notify={RECORD} # {SECRET}", expect=1)
    until(lambda: told(user))
    user.cli("resume", "run", "--wait", expect=1)
    until(lambda: len(told(user)) > 1)
    assert SECRET not in user.cli("status", "run").stdout + user.cli("status", "run", "--json").stdout
    assert told(user) == ["failure failed"] * 2


def test_a_hang_that_is_left_alone_is_told(user):
    run = user.submit(local=True, notify=RECORD, recovery={"via": "none"}, **hanging_job())
    assert until(lambda: told(user)) == ["failure running"]
    user.cli("cancel", run.path)
    run.finish("cancelled")
    assert told(user) == ["failure running", "end cancelled"]


def test_a_notice_that_a_requeue_cuts_off_is_sent_by_the_next_allocation(user, slurm):
    slow_at_first = f'[ "${{SLURM_RESTART_COUNT:-0}}" != 0 ] || sleep 600; {RECORD}'
    run = user.submit(notify=slow_at_first, recovery={"via": "requeue"}, **hanging_job())
    job_id = run.journal().job_id
    until(lambda: run.journal().attempts and slurm.job(job_id, "State") == "PENDING")
    slurm.run("scontrol", "update", f"JobId={job_id}", "StartTime=now")
    run.finish("completed")
    # One recovery notice is for the shrink, and one for the start from nothing that follows it.
    assert sorted(told(user)) == ["end completed", "recovery running", "recovery running"]


def test_scancel_is_told_though_it_signals_every_process(user, slurm):
    run = user.submit(command=stepper("--until", "never"), notify=f"sleep 0.5; {RECORD}")
    run.await_steps()
    slurm.run("scancel", "--full", "--signal=TERM", run.journal().job_id)
    run.finish("cancelled")
    assert told(user) == ["end cancelled"]


def test_an_end_without_a_supervisor_is_told_by_the_command_that_finds_it(user):
    run = user.submit(local=True, command="true", setup="false", notify=RECORD)
    until(lambda: not run.processes())
    elsewhere = {"CLUSTERRUN_HOME": str(user.folder / "someone-else")}
    assert "failed" in user.cli("status", run.path, env=elsewhere).stdout
    assert not (run.path / "notified").exists()
    user.cli("status")
    run.finish("failed")
    assert until(lambda: told(user)) == ["failure failed"]


def test_a_notifier_that_hangs_is_ended_with_its_children(user, monkeypatch):
    run = user.submit(local=True, command="true", setup="false", notify="sleep 600 & echo $! > pid; wait")
    until(lambda: not run.processes())
    user.cli("status", run.path, env={"CLUSTERRUN_HOME": str(user.folder / "someone-else")})
    monkeypatch.setattr(sender, "PATIENCE_SECONDS", 3)
    courier = sender.NotificationSender(RunDir(run.path), read_plan(run.dir).job)
    courier.send_what_is_due()
    child = psutil.Process(int(until(lambda: told(user, "pid"))[0]))
    until(lambda: run.journal().events[-1]["event"] == "notifier_failed")
    assert "took more than 3s" in run.journal().events[-1]["text"]
    until(lambda: child not in run.processes(), 30)


def test_a_url_that_apprise_cannot_use_is_refused_at_once_and_not_shown(user):
    done = user.cli("submit", user.job_file(command="true", notify=f"pigeon://{SECRET}"), "--local", expect=2)
    assert "Notifier 1 has a URL that Apprise can't use" in done.stderr
    assert SECRET not in done.stderr + done.stdout
    assert not (user.folder / "clusterrun-runs").exists()
