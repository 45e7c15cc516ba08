import dataclasses
import json
import os
import pwd
import re
from dataclasses import replace

import pytest

from clusterrun.runs.usage.formats import BLAME, ENDED, LIVE, SUMMARY, Blame, Holding, OpenAttempt, Summary, Use
from clusterrun.runs.usage.permissions import folder_problem
from clusterrun.runs.usage.reading import MOST_BYTES, read_folder
from clusterrun.runs.usage.writing import dated_name, new_token, publish
from tests.support.usage_dir import as_json, make_usage_dir, metrics, printed

ME = pwd.getpwuid(os.getuid()).pw_name
STARVED = Use({"startup": 450, "data_wait": 1800}, measured_seconds=7200, utilisation=40)
HANG = Summary("a1", "gpu", ("n1", "n2"), (), 8, 7200, 900, True, "out_of_memory", "shrink", attempt=1, use=STARVED)
FAULT = Summary("a1", "gpu", ("n1", "n2"), ("n2",), 8, 3600, 3600, False, "hardware", "exclude_node", attempt=2)
FAULT = replace(FAULT, job_id="17", confirmed=True, evidence=("GPU 3 has fallen off the bus",))
SUCCESS = Summary("b2", None, ("n2",), (), 1, 3600, 0, False, None, None, use=Use({}, 3600, 91))
HOLDING = Holding("token", "a1", "17", "gpu", ("n1", "n2"), 8, 9000, "none", {"setup": 900, "stage": 450})
UNHEALTHY = Blame("c3", "18", ("n2", "n3"), "health_check", ("GPU 0: Fail",))

as_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file to another user")


@pytest.fixture
def folder(tmp_path, cluster_file):
    return make_usage_dir(tmp_path, cluster_file)


@pytest.fixture
def history(folder):
    for summary in (HANG, FAULT, SUCCESS):
        add(folder, summary)
    return folder


def add(folder, record, kind=SUMMARY, *, time=None):
    path = folder / (dated_name(kind) if time is None else f"{time}-{new_token()}{kind}")
    assert publish(path, record)
    return path


def wasted(totals):
    return {reason: hours for reason, hours in totals["gpu_hours_wasted"].items() if hours}


def test_totals(history, user):
    report = json.loads(user.cli("cluster", "usage", "--json").stdout)
    whole = report["total"]
    counts = {"runs": 2, "attempts": 3, "hangs": 1, "recoveries": 2, "gpu_hours": 25, "gpu_hours_lost": 10}
    assert counts.items() <= whole.items()
    assert (whole["gpu_hours_measured"], whole["utilisation"]) == (17, 43)
    assert wasted(whole) == {"startup": 1, "data_wait": 4}
    assert report["groups"] == [{"name": ME, **whole}]
    assert report == as_json("usage")


@pytest.mark.parametrize(
    ("by", "hours"),
    [
        ("node", [("n1", 13.5), ("n2", 14.5)]),
        ("partition", [("gpu", 27), ("(default)", 1)]),
        ("cause", [("hardware", 8), ("out_of_memory", 16), ("(outside attempts)", 3), ("(success)", 1)]),
    ],
)
def test_groups_add_up_to_the_whole_and_the_costliest_is_first(history, by, hours):
    add(history, HOLDING, ENDED)
    assert [(group["name"], group["gpu_hours"]) for group in as_json("usage", "--by", by)["groups"]] == hours


def test_the_table(history):
    add(history, HOLDING, ENDED)
    table = printed("usage", "--by", "partition", "--since", "1h")
    assert re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d", "WHEN", table) == (
        "PARTITION  RUNS  ATTEMPTS  HANGS  RECOVERIES  GPU-HOURS  LOST  UTILISATION\n"
        "gpu        1     2         1      2           27.0       10.0  40% (seen for 59% of the time)\n"
        "(default)  1     1         0      0           1.0        0.0   91%\n"
        "total      2     3         1      2           28.0       10.0  43% (seen for 61% of the time)\n"
        "\n"
        "GPU-hours without training:\n"
        "PARTITION  DATA WAIT  SETUP  STAGE  START-UP\n"
        "gpu        4.0        2.0    1.0    1.0\n"
        "(default)  0.0        0.0    0.0    0.0\n"
        "total      4.0        2.0    1.0    1.0\n"
        "\n"
        "FAILING NODE  BLAMED  ATTEMPTS  USERS  CAUSES\n"
        "n2            1       3         1      hardware\n"
        "\n"
        f"n2: hardware in job 17 of {ME}, WHEN\n"
        "    GPU 3 has fallen off the bus\n"
    )


def test_prometheus_reads_the_metrics_whatever_a_user_calls_a_partition(history):
    odd = 'a "b" \\n é} 1'
    add(history, replace(FAULT, partition=odd))
    values = metrics("usage", "--by", "partition")
    assert values["usage_gpu_seconds", "gpu"] == 24 * 3600
    assert values["usage_wasted_gpu_seconds", "gpu", "data_wait"] == 4 * 3600
    assert values["usage_gpu_utilisation_ratio", "gpu"] == 0.4
    assert values["usage_attempts", odd] == 1
    assert ("usage_gpu_utilisation_ratio", odd) not in values
    assert values["node_blames", "n2"] == 2


def test_utilisation_that_was_not_seen_is_unknown(folder):
    add(folder, FAULT)
    assert as_json("usage")["total"]["utilisation"] is None
    assert printed("usage").splitlines()[1].endswith("unknown")


def test_an_attempt_counts_once_from_its_live_file_or_else_from_its_summary(folder):
    add(folder, replace(HOLDING, outside_attempts={}, attempt=OpenAttempt(1, 3600, use=STARVED)), LIVE)
    so_far = as_json("usage")["total"]
    assert (so_far["gpu_hours"], so_far["attempts"], wasted(so_far)["data_wait"]) == (8, 0, 4)
    add(folder, HANG)
    in_the_end = as_json("usage")["total"]
    assert (in_the_end["gpu_hours"], in_the_end["attempts"], wasted(in_the_end)["data_wait"]) == (16, 1, 4)


def test_an_allocation_with_several_files_counts_by_its_latest(folder):
    add(folder, HOLDING, ENDED)
    add(folder, replace(HOLDING, seconds=9900, outside_attempts={"setup": 900, "after": 900}), LIVE)
    assert wasted(as_json("usage")["total"]) == {"setup": 2, "after": 2}


@pytest.mark.parametrize(("kind", "lost"), [(LIVE, 0), (ENDED, 2)])
def test_time_in_setup_is_lost_once_the_job_has_ended_there(folder, kind, lost):
    add(folder, replace(HOLDING, reason="setup", outside_attempts={"setup": 900}), kind)
    whole = as_json("usage")["total"]
    assert (whole["runs"], whole["gpu_hours"], whole["gpu_hours_lost"]) == (1, 2, lost)


def test_blame_from_attempts_and_from_checks_is_listed_with_its_evidence(folder):
    add(folder, FAULT, time=100)
    add(folder, UNHEALTHY, BLAME, time=200)
    first, second = as_json("usage")["failing_nodes"]
    assert (first["node"], first["blamed"], first["causes"]) == ("n2", 2, ["hardware", "health_check"])
    assert [(each["job_id"], each["evidence"]) for each in first["blame"]] == [
        ("18", ["GPU 0: Fail"]),
        ("17", ["GPU 3 has fallen off the bus"]),
    ]
    assert (second["node"], second["blamed"], second["attempts"]) == ("n3", 1, 0)


def test_a_run_can_take_back_its_own_earlier_blame_and_no_other(folder):
    add(folder, FAULT, time=100)
    add(folder, UNHEALTHY, BLAME, time=100)
    add(folder, replace(FAULT, blamed_nodes=(), cleared_nodes=("n2",)), time=200)
    add(folder, replace(UNHEALTHY, nodes=("n3",), withdrawn=True), BLAME, time=200)
    add(folder, replace(UNHEALTHY, nodes=("n3",)), BLAME, time=300)
    nodes = as_json("usage")["failing_nodes"]
    assert [(each["node"], each["blamed"], each["causes"]) for each in nodes] == [
        ("n2", 1, ["health_check"]),
        ("n3", 1, ["health_check"]),
    ]
    assert "n2: hardware (withdrawn) in job 17" in printed("usage")


def test_a_check_that_the_run_doubts_shows_its_evidence_and_blames_nobody(folder):
    add(folder, replace(UNHEALTHY, withdrawn=True), BLAME)
    assert [each["blamed"] for each in as_json("usage")["failing_nodes"]] == [0, 0]
    assert "    GPU 0: Fail" in printed("usage")


def test_since(history, user):
    assert "holds no summaries since 2999-01-01" in printed("usage", "--since", "2999-01-01")
    assert "like 7d" in user.cli("cluster", "usage", "--since", "7", expect=2).stderr


def test_two_formats_at_once_are_refused(history, user):
    assert "Give one of them" in user.cli("cluster", "usage", "--json", "--format", "prometheus", expect=2).stderr


@pytest.mark.parametrize(("text", "remedy"), [("", "install -d -m 1777"), ("usage_dir: gone", "cluster check")])
def test_without_a_folder_the_command_says_what_to_do(cluster_file, user, text, remedy):
    cluster_file.write_text(text)
    assert remedy in user.cli("cluster", "top", expect=2).stderr


def test_writing_never_raises(folder):
    assert not publish(folder / "missing" / "a.json", HANG)
    assert not publish(folder / "a.json", replace(HANG, gpus=object()))
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("umask", [0o077, 0])
def test_all_can_read_a_summary_and_only_its_owner_can_write_it(folder, umask):
    before = os.umask(umask)
    try:
        add(folder, HANG)
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [0o644]


@as_root
def test_a_summary_counts_for_its_owner_whatever_it_claims(folder):
    path = folder / "claim.json"
    path.write_text(json.dumps({"version": 1, "user": ME, **dataclasses.asdict(HANG)}))
    path.chmod(0o644)
    os.chown(path, 54321, -1)
    assert [each.user for each in read_folder(folder).summaries] == ["54321"]


@as_root
def test_one_user_cant_withdraw_anothers_blame(folder):
    add(folder, UNHEALTHY, BLAME, time=100)
    os.chown(add(folder, replace(UNHEALTHY, withdrawn=True), BLAME, time=200), 54321, -1)
    assert [each["blamed"] for each in as_json("usage")["failing_nodes"]] == [1, 1]


def test_what_is_no_sound_report_is_skipped(folder):
    real = add(folder, HANG)
    sound = json.loads(real.read_text())
    (folder / "symlink.json").symlink_to(real)
    os.link(real, folder / "hard-link.json")
    os.mkfifo(folder / "pipe.json")
    (folder / "folder.json").mkdir()
    (folder / "open.json").write_text(real.read_text())
    (folder / "open.json").chmod(0o666)
    changes = [
        {"gpus": -1},
        {"seconds": float("nan")},
        {"seconds": 1e300},
        {"nodes": "n1"},
        {"cause": "\x1b[2J"},
        {"partition": "\ud800"},
        {"partition": "p" * 1000},
        {"evidence": ["a\nb"]},
        {"evidence": ["a"] * 100},
        {"use": {"utilisation": 101}},
        {"padding": " " * MOST_BYTES},
        {"version": 2},
    ]
    deep = json.dumps(sound | {"deep": "X"}).replace('"X"', "[" * 100_000 + "]" * 100_000)
    texts = ["", "[]", "{}", deep, *(json.dumps(sound | change) for change in changes)]
    bad = {f"bad{number}.json": text.encode() for number, text in enumerate(texts)}
    bad["latin.json"] = real.read_bytes().replace(b"shrink", b"\xff")
    bad |= {f"summary{kind}": real.read_bytes() for kind in (LIVE, ENDED, BLAME)}
    for name, data in bad.items():
        (folder / name).write_bytes(data)
        (folder / name).chmod(0o644)

    contents = read_folder(folder)

    assert ([each.content for each in contents.summaries], contents.skipped) == ([HANG], 4 + len(bad))


def test_a_file_of_any_date_can_be_shown(folder):
    path = add(folder, UNHEALTHY, BLAME).rename(folder / f"undated{BLAME}")
    os.utime(path, (2**62, 2**62))
    add(folder, FAULT, time="9" * 200)
    assert "GPU 0: Fail" in printed("usage")


def test_fields_and_reasons_of_a_later_release_are_passed_over(folder):
    path = add(folder, replace(HANG, use=Use({"startup": 450, "weather": 60})))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"later": [1]}))
    assert wasted(as_json("usage")["total"]) == {"startup": 1}


@pytest.mark.parametrize(("mode", "remedy"), [(0o1777, None), (0o1770, None), (0o777, "+t"), (0o755, "1777")])
def test_the_folders_permissions(folder, mode, remedy):
    folder.chmod(mode)
    problem = folder_problem(folder)
    assert f"chmod {remedy}" in problem if remedy else problem is None
