"""Finding a program's processes."""

import os
import shutil
import subprocess

from clusterrun.worker import tree


def test_a_child_is_found_whatever_its_name(tmp_path):
    program = tmp_path / "a) S 1 (b"
    program.symlink_to(shutil.which("sh"))
    with subprocess.Popen([program, "-c", "read line"], stdin=subprocess.PIPE) as child:
        assert child.pid in [process.pid for process in tree.children(os.getpid())]
