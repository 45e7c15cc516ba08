"""Names and commands in any script, under any locale."""

import pytest
import yaml

from clusterrun.cli import output
from clusterrun.runs.registry import unused_id

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.mark.parametrize(("name", "stem"), [("cafe\u0301 1", "caf\u00e9-1"), ("हिंदी", "हिंदी"), ("../a/b", "a-b")])
def test_an_id_keeps_the_letters_of_its_name(name, stem):
    assert unused_id(name).rpartition("-")[0] == stem


def test_a_printed_file_is_the_same_in_any_locale(user):
    (user.folder / "old.sbatch").write_text("#!/bin/bash\n#SBATCH -N1\necho 語音\npython a.py\n", encoding="utf-8")
    imported = user.cli("import", "old.sbatch", env=ASCII_LOCALE).stdout
    assert yaml.safe_load(imported)["setup"] == ["echo 語音"]
    (user.folder / "job.yaml").write_text(imported, encoding="utf-8")
    assert "echo 語音" in user.cli("submit", "job.yaml", "--dry-run", env=ASCII_LOCALE).stdout


def test_a_name_that_the_locale_cannot_write_is_refused(user):
    job = user.job_file(name="語音", command="true")
    assert "Use a UTF-8 locale" in user.cli("submit", job, "--local", env=ASCII_LOCALE, expect=2).stderr


def test_a_table_lines_up_whatever_the_script():
    rows = [("RUN", "STATE"), ("語音語音", "wide"), ("cafe\u0301", "accent")]
    assert output.columns(rows) == ["RUN       STATE", "語音語音  wide", "cafe\u0301      accent"]


def test_wide_text_is_cut_to_the_room_that_it_has():
    assert output.cut("語音語音", 8) == "語音語音"
    assert output.cut("語音語音", 7) == "語音..."
