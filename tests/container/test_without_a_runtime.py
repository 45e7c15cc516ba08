"""What is settled before a container starts: the job's keys, the checks at submit, and the runtime's arguments."""

import os
import subprocess
from pathlib import Path

import pytest

from clusterrun.errors import BadInput
from clusterrun.runs.live.orders import Container
from clusterrun.runs.plans import container_of
from clusterrun.spec.container_paths import Mount
from clusterrun.spec.plan import load_plan
from clusterrun.worker.container import runtimes
from clusterrun.worker.container.bundled_servers import shield_bundled
from clusterrun.worker.container.entry import entry_script
from clusterrun.worker.container.mounts import mounts_for
from clusterrun.worker.container.variables import Variables, for_the_program, for_the_runtime
from tests.support.user import story

SITE = """
container: {runtime: enroot, mounts: [/site]}
partitions:
  gpu: {container: {image: /images/torch.sqsh, mounts: ["/fast:/data:ro"]}}
"""


@pytest.fixture
def plan_of(tmp_path, monkeypatch):
    """Reads a job whose workdir holds two images, on a machine that has `apptainer` and no `enroot`."""
    for name in ("a.sif", "a.sqsh", "apptainer"):
        (tmp_path / name).touch(mode=0o700)
    monkeypatch.setenv("PATH", str(tmp_path))

    def read(job, cluster="partitions: {}", local=False):
        Path(os.environ["CLUSTERRUN_CLUSTER"]).write_text(cluster)
        (tmp_path / "job.yaml").write_text(f"command: python train.py\n{job}\n")
        return load_plan(tmp_path / "job.yaml", local=local)

    return read


SECTIONS = {  # the job's key, the cluster file; the image, the runtime and the mounts
    "a SIF file is Apptainer's": ("{image: a.sif}", "partitions: {}", ("a.sif", "apptainer", ())),
    "a squashfs file is enroot's": ("{image: a.sqsh}", "partitions: {}", ("a.sqsh", "enroot", ())),
    "unless the site says otherwise": (
        "{image: a.sqsh}",
        "container: {runtime: apptainer}",
        ("a.sqsh", "apptainer", ()),
    ),
    "the partition gives it all": ("{}", SITE, ("/images/torch.sqsh", "enroot", ("/site", "/fast:/data:ro"))),
    "mounts add up": (
        "{image: a.sif, mounts: /tmp}",
        SITE,
        ("a.sif", "apptainer", ("/site", "/fast:/data:ro", "/tmp")),
    ),
    "a container of enroot's, by name": ("{image: train, runtime: enroot}", "partitions: {}", ("train", "enroot", ())),
}


@pytest.mark.parametrize("case", SECTIONS)
def test_the_partition_completes_the_jobs_key(plan_of, case):
    section, cluster, expected = SECTIONS[case]
    container = container_of(plan_of(f"container: {section}", cluster).job)
    assert (container.image, container.runtime, container.mounts) == expected


def test_a_job_without_the_key_runs_on_the_host_whatever_the_partition_offers(plan_of):
    assert container_of(plan_of("", SITE).job) is None


REFUSALS = {
    "container: {mounts: /tmp}": "container.image is not set, and no partition gives one",
    "container: {image: b.sif}": "b.sif does not exist",
    "container: {image: /tmp/none.sif}\nsetup: module load apptainer": "/tmp/none.sif does not exist",
    "container: {image: 'docker://ubuntu'}": "`apptainer pull`",
    "container: {image: 'nvcr.io#nvidia/pytorch:25.01-py3'}": "is in a registry",
    "container: {image: 'ubuntu:22.04'}": "is in a registry",
    "container: {image: a.sif, runtime: enroot}": "can't start a.sif",
    "container: {image: a.sif, runtime: docker}": "Choose from: apptainer, enroot",
    "container: {image: a.sif, mounts: corpus}": "corpus does not exist",
    "container: {image: a.sif, mounts: '/tmp:data'}": "is not absolute",
    "container: {image: a.sif, mounts: '/a:/b:/c'}": "is not a mount",
}


@pytest.mark.parametrize("job", REFUSALS)
def test_what_is_surely_wrong_is_refused_at_submit(plan_of, job):
    with pytest.raises(BadInput) as refusal:
        plan_of(job)
    assert REFUSALS[job] in str(refusal.value)


ONLY_THE_NODES_KNOW = {  # on a cluster a warning, and under --local a refusal
    "container: {image: a.sif, mounts: /none}": "/none does not exist",
    "container: {image: /none/a.sif}": "/none/a.sif does not exist",
    "container: {image: a.sqsh}": "there is no `enroot`",
}


@pytest.mark.parametrize("job", ONLY_THE_NODES_KNOW)
def test_what_the_nodes_may_have_is_refused_only_on_this_machine(plan_of, job):
    (warning,) = plan_of(job).warnings
    assert ONLY_THE_NODES_KNOW[job] in warning
    with pytest.raises(BadInput, match=ONLY_THE_NODES_KNOW[job]):
        plan_of(job, local=True)


@pytest.mark.parametrize(
    ("job", "cluster"),
    [
        ("container: {}", SITE),
        ("container: {image: /tmp/b.sif}\nstage: cp a.sif /tmp/b.sif", "partitions: {}"),
        ("container: {image: a.sif, mounts: '$SLURM_TMPDIR:/data'}", "partitions: {}"),
        ("container: {image: a.sqsh}\nsetup: module load enroot", "partitions: {}"),
    ],
)
def test_what_the_site_or_the_job_provides_gets_no_warning(plan_of, job, cluster):
    assert plan_of(job, cluster).warnings == ()


def test_a_search_path_that_setup_sets_for_nothing_gets_a_warning(plan_of):
    (warning,) = plan_of("container: {image: a.sif}\nsetup: export PYTHONPATH=src").warnings
    assert "set env.PYTHONPATH" in warning


def test_a_dry_run_shows_the_image(user):
    (user.folder / "a.sif").touch()
    job = user.job_file(command="true", container={"image": "a.sif", "mounts": ["/tmp:/data"]})
    script = user.cli("submit", job, "--dry-run").stdout
    assert "# It runs under apptainer, in the image:\n#   a.sif\n" in script
    assert "#   /tmp:/data\n" in script


LACKING = {  # the job's keys, and what the run says
    "a runtime": ({"setup": "PATH=/none"}, "there is no `apptainer` on this node's PATH"),
    "an image": ({"stage": "rm a.sif"}, "a.sif is missing or unreadable on this node"),
    "a mount": ({"stage": "rmdir corpus"}, "corpus does not exist on this node"),
    "a variable": ({"container": {"image": "$UNSET/a.sif"}}, "$UNSET is not set on this node"),
    "a mount for `before`": ({"setup": "rmdir corpus", "before": "true"}, "corpus does not exist on this node"),
    "a runtime that starts nothing": ({}, "the container did not start: apptainer exited with status 0"),
}


@pytest.mark.parametrize("case", LACKING)
def test_what_a_node_lacks_stops_the_run_with_its_reason(user, monkeypatch, case):
    keys, reason = LACKING[case]
    (user.folder / "corpus").mkdir()
    (user.folder / "a.sif").touch()
    (user.folder / "apptainer").write_text("#!/bin/sh\n")
    (user.folder / "apptainer").chmod(0o700)
    monkeypatch.setenv("PATH", str(user.folder), prepend=os.pathsep)
    job = {"command": "true", "container": {"image": "a.sif", "mounts": "corpus"}} | keys
    run = user.submit(local=True, **job)
    assert story(run.finish("failed")) == ([] if "before" in keys else [("error", [0], "stop")])
    assert run.shows(reason, "explain")


def test_whose_value_a_variable_gets():
    container = Container("a.sif", "apptainer", "/w", env_names=("CC", "PYTHONPATH"), setup_names=("SET_UP", "PATH"))
    of_the_host = ["PATH", "LD_PRELOAD", "CUDA_HOME", "BASH_ENV", "BASH_FUNC_module%%", "APPTAINER_BIND"]
    fixed = ["CC", "SET_UP", "RANK", "SLURM_PROCID", "CUDA_VISIBLE_DEVICES"]
    env = dict.fromkeys([*of_the_host, *fixed, "PYTHONPATH", "HF_TOKEN"], "x")
    variables = for_the_program(container, env, given=["RANK", "LD_PRELOAD"])
    assert variables == Variables(dict.fromkeys(fixed, "x"), {"HF_TOKEN": "x"}, {"PYTHONPATH": "x"})


def test_the_runtime_gets_its_own_settings_from_the_job_and_not_the_images_search_paths():
    env = for_the_runtime({"PATH": "/host"}, {"PATH": "/image", "APPTAINER_OVERLAY": "o.img", "APPTAINER_PID": "1"})
    assert runtimes.apptainer_environment(env) == {"PATH": "/host", "APPTAINER_OVERLAY": "o.img"}


def test_a_snapshots_start_up_file_goes_on_to_the_images(tmp_path):
    nothing = Variables({}, {}, {})
    script = entry_script(["env"], nothing, workdir="/", pid_file=tmp_path / "pid", bash_env="/snapshot")
    seen = subprocess.check_output(["sh", "-c", script], env={"BASH_ENV": "/image"}, text=True).split()
    assert {"BASH_ENV=/snapshot", "CLUSTERRUN_BASH_ENV=/image"} <= set(seen)


def test_the_folder_of_the_checkpoints_and_the_nodes_own_disk_are_mounted_unasked(plan_of, tmp_path_factory):
    checkpoints = tmp_path_factory.mktemp("checkpoints")
    disk = tmp_path_factory.mktemp("disk")
    job = f"container: {{image: a.sif}}\nresume: {{glob: '{checkpoints}/run-*/last.pt', args: '--from {{checkpoint}}'}}"
    mounts = mounts_for(container_of(plan_of(job).job), [], {"SLURM_TMPDIR": str(disk), "TMPDIR": "/none"})
    assert {str(checkpoints), str(disk)} < {mount.target for mount in mounts}
    assert Mount("/none", "/none") not in mounts


def apptainer_with_its_own_server(folder, setuid):
    """A stand-in that answers `buildcfg`. Its server sends itself SIGTERM."""
    settings = f"LIBEXECDIR={folder} APPTAINER_CONF_FILE={folder}/site.conf APPTAINER_SUID_INSTALL={setuid:d}"
    scripts = {"command": f"printf '%s\\n' {settings}", "apptainer/bin/squashfuse_ll": "kill -TERM $$; echo serving"}
    (folder / "apptainer/bin").mkdir(parents=True)
    (folder / "site.conf").write_text("mount home = no\n# binary path =\nbinary path = /site:$PATH:/bin\n")
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o700)
    return str(folder / "command")


def test_a_server_that_apptainer_brings_is_shielded_and_the_sites_other_settings_stay(tmp_path):
    variables = shield_bundled(apptainer_with_its_own_server(tmp_path, setuid=False), {}, tmp_path)
    settings = [line for line in Path(variables["APPTAINER_CONFIG_FILE"]).read_text().split("\n") if line[:1].isalpha()]
    assert settings == ["mount home = no", f"binary path = /site:{tmp_path}/bundled:$PATH:/bin"]
    assert subprocess.check_output([tmp_path / "bundled/squashfuse_ll"], text=True) == "serving\n"


def test_a_setuid_apptainer_keeps_the_sites_configuration(tmp_path):
    assert shield_bundled(apptainer_with_its_own_server(tmp_path, setuid=True), {}, tmp_path) == {}


@pytest.mark.parametrize(("device", "options"), [("nvidiactl", ["--nv"]), ("kfd", ["--rocm"]), ("null", [])])
def test_apptainer_is_asked_for_the_gpus_that_the_node_has_a_driver_for(tmp_path, device, options):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev" / device).touch()
    words = runtimes.apptainer_arguments("a.sif", [], runtimes.gpu_vendor(tmp_path), Path("/entry"))
    assert words == ["exec", "--cleanenv", *options, "a.sif", "/bin/sh", "/entry"]


@pytest.mark.parametrize(
    ("vendor", "of_the_image", "added"),
    [
        ("nvidia", "", ["NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_DRIVER_CAPABILITIES=compute,utility"]),
        ("nvidia", "NVIDIA_DRIVER_CAPABILITIES=all", ["NVIDIA_VISIBLE_DEVICES=all"]),
        (None, "NVIDIA_VISIBLE_DEVICES=all", ["NVIDIA_VISIBLE_DEVICES=void"]),
    ],
)
def test_enroots_hook_is_asked_for_nvidias_driver_where_there_is_one(tmp_path, vendor, of_the_image, added):
    (tmp_path / "environment").write_text(of_the_image)
    script = runtimes.enroot_configuration([], vendor) + "environ"
    env = os.environ | {"ENROOT_ENVIRON": str(tmp_path / "environment")}
    assert subprocess.check_output(["bash", "-e", "-c", script], env=env, text=True).split() == added
