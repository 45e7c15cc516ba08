import os

import pytest
import yaml

from clusterrun.errors import BadInput
from clusterrun.runs.code import selection
from clusterrun.spec.plan import load_plan


def select(folder, files, command="true", **job):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "job.yaml").write_text(yaml.safe_dump({"command": command, "snapshot": True, **job}))
    return selection.select_code(load_plan(folder / "job.yaml", [], local=True))


def test_code_is_told_from_data_results_and_environments(tmp_path):
    taken = ["a.py", "src/data/set.py", "conf/exp/a.yaml", "configs/data/b.json", "pkg/runs/__init__.py", "ds.json"]
    taken += ["results/named.yaml", "options.txt"]
    left = ["env/pyvenv.cfg", "env/bin/tool.py", ".git/hook.sh", "exp/1/train.py", "data/train.json", "notes.txt"]
    left += ["try3/config.yaml", "try3/last.ckpt", "mine/used.yaml", *(f"audio/{n}.json" for n in range(51))]
    command = "python a.py results/named.yaml --config options.txt --output_dir mine"
    assert sorted(select(tmp_path, dict.fromkeys(taken + left, "x"), command).files) == sorted(taken)


def test_a_corpus_is_not_read_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr("clusterrun.runs.code.search._MOST_BARREN_ENTRIES", 50)
    corpus = {f"speech/{speaker}/{n}.wav": "" for speaker in range(20) for n in range(10)}
    opened = []
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: opened.append(path) or scandir(path))
    assert list(select(tmp_path, corpus | {"z/y/x/model.py": ""}).files) == ["z/y/x/model.py"]
    assert len(opened) < 10


def test_past_the_limit_it_refuses_and_the_remedy_works(tmp_path):
    (tmp_path / "vendor").mkdir()
    for name in ("vendor/table.py", "corpus.tar", "manifest.json"):
        with (tmp_path / name).open("w") as file:
            file.truncate(selection.MOST_SNAPSHOT_BYTES + 1)
    with pytest.raises(BadInput, match=r"limit of 100 MiB. The largest part is vendor.*\n.*\.clusterrunignore"):
        select(tmp_path, {"a.py": ""})
    assert list(select(tmp_path, {}, snapshot=False).files) == ["a.py"]
    assert list(select(tmp_path, {".clusterrunignore": "# not ours\nvendor/"}).files) == ["a.py"]


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "MOST_SNAPSHOT_FILES", 3)
    assert len(select(tmp_path, {f"gen/{n}.py": "" for n in range(3)}).files) == 3
    with pytest.raises(BadInput, match=r"limit of 3 files\. The largest part is gen"):
        select(tmp_path, {"a.py": ""})


FILES = {"t.py": "", "c/a.yaml": "", "env.sh": "", "run.sh": ". ./env.sh", "posix.sh": "#!/bin/sh"}
USES = {  # the job, what is read as it is now, what is left out
    "python is served": ({"command": "X=1 srun python t.py c/a.yaml 2>&1 | tee log"}, [], []),
    "a variable is followed": ({"command": 'f=c/a.yaml; python t.py --lr $(yq .lr "$f")'}, ["c/a.yaml"], []),
    "a mention is no read": ({"command": "echo c/a.yaml # cat t.py"}, [], []),
    "a script's own lines count": ({"command": "bash run.sh"}, ["env.sh"], []),
    "sh has no BASH_ENV": ({"command": "./posix.sh"}, ["posix.sh"], []),
    "setup is not served": ({"command": "true", "setup": "python t.py"}, ["t.py"], []),
    "python without the probe": ({"command": "python -I t.py"}, sorted(FILES), []),
    "a PYTHONPATH that is kept": ({"command": "PYTHONPATH=src:$PYTHONPATH python t.py"}, [], []),
    "an edit in place": ({"command": "sed -i s/1/2/ c/a.yaml"}, [], ["c/a.yaml"]),
    "a redirection to an unknown folder": ({"command": 'envsubst > "$1/a.yaml"'}, [], ["c/a.yaml"]),
    "a record in the run directory": ({"command": "env > {run_dir}/a.yaml"}, [], []),
    "a copy for the record": ({"command": "cp c/a.yaml $1/; python t.py c/a.yaml"}, ["c/a.yaml"], []),
}


@pytest.mark.parametrize("use", USES)
def test_what_bash_lines_do_with_a_file(tmp_path, use):
    job, read_live, left_out = USES[use]
    code = select(tmp_path, FILES, **job)
    assert (sorted(code.read_live), sorted(code.left_out)) == (read_live, left_out)
