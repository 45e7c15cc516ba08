import subprocess
import sys

import pytest

from tests.frameworks import apart


@pytest.mark.long
def test_those_that_import_the_frameworks_pass_in_a_process_of_their_own(tmp_path, pytestconfig):
    assert apart.FILES
    argv = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}", *apart.FILES]
    done = subprocess.run(argv, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
