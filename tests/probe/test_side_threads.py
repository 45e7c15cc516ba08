"""The probe's threads must never harm the program: not while it runs, not when it forks and not when it exits."""

import shutil
import subprocess

import pytest

from tests.probe.programs import VERSIONS, python_of, run

every_python = pytest.mark.parametrize("version", VERSIONS)

# The sampler never pauses, and the GIL changes hands as often as it can.
SPED_UP = """
import gc, importlib, os, sys, threading, time
importlib.import_module("_clusterrun_probe.sampler").PERIOD_SECONDS = 0
program = importlib.import_module("_clusterrun_probe.program")
slot = program._agent.slot
sys.setswitchinterval(1e-6)

def sampling(count):
    last = slot.samples + count
    while slot.samples < last and slot.read("activity") != "unseen":
        yield
"""

COLLECTS_OFTEN = """
unfreed = []

class Tensor:
    def __init__(self):
        self.cycle = self
        unfreed.append(None)

    def __del__(self):
        unfreed.pop()
        time.sleep(1e-5)  # gives up the GIL, as torch's does

def descend(depth):
    if depth:
        return descend(depth - 1)
    if len(unfreed) < 10:
        Tensor()
    time.sleep(0)

def overwrite_the_frames(depth, a=1.5, b=2.5, c=3.5):
    return depth and overwrite_the_frames(depth - 1)

gc.set_threshold(20)
for _ in sampling(600):
    descend(40)
    overwrite_the_frames(40)
    time.sleep(0)
print("trained")
"""


@every_python
def test_a_finalizer_that_gives_up_the_gil_does_not_pull_frames_from_under_the_sampler(version, tmp_path):
    done, _ = run(SPED_UP + COLLECTS_OFTEN, tmp_path, python=python_of(version))
    assert (done.stdout, done.stderr) == ("trained\n", "")


FREES_BY_COUNTING = """
import weakref

class Tensor:
    pass

def forward(depth, tensor):
    return forward(depth - 1, tensor) if depth else time.sleep(0)

def fail(tensor):
    raise RuntimeError("CUDA out of memory", tensor)

kept_alive = 0
for _ in sampling(400):
    tensor = Tensor()
    alive = weakref.ref(tensor)
    forward(40, tensor)
    try:
        fail(tensor)
    except RuntimeError:
        time.sleep(0)
    del tensor
    kept_alive += alive() is not None
print(kept_alive)
"""


@every_python
def test_the_sampler_keeps_no_tensor_alive_through_a_frame_or_an_exception(version, tmp_path):
    done, _ = run(SPED_UP + FREES_BY_COUNTING, tmp_path, python=python_of(version))
    assert (done.stdout, done.stderr) == ("0\n", "")


TOGGLES_THE_COLLECTOR = """
surprises = 0
for _ in sampling(600):
    for switch, expected in (gc.enable, True), (gc.disable, False):
        switch()
        for _ in range(200):
            surprises += gc.isenabled() != expected
print(surprises)
"""


@every_python
def test_the_collector_is_always_as_the_program_set_it(version, tmp_path):
    done, _ = run(SPED_UP + TOGGLES_THE_COLLECTOR, tmp_path, python=python_of(version))
    assert (done.stdout, done.stderr) == ("0\n", "")


GOES_ON_IN_ITS_HANDLER = """
try:
    raise RuntimeError("CUDA out of memory")
except RuntimeError:
    for step in range(3):
        for _ in sampling(3):
            time.sleep(0)
        program.beat()
    print(slot.ooms, slot.read("handling"))
"""


@pytest.mark.parametrize("version", VERSIONS[2:])
def test_an_error_that_is_handled_over_several_steps_counts_once(version, tmp_path):
    done, _ = run(SPED_UP + GOES_ON_IN_ITS_HANDLER, tmp_path, python=python_of(version))
    assert done.stdout == "1 RuntimeError: CUDA out of memory\n"


# Like torch's bindings, it gives up the GIL and takes it back in a destructor, through which nothing may unwind.
NATIVE_CALL = """
#include <unistd.h>
extern "C" void* PyEval_SaveThread();
extern "C" void PyEval_RestoreThread(void*);
struct WithoutGil {
    void* thread = PyEval_SaveThread();
    ~WithoutGil() { PyEval_RestoreThread(thread); }
};
extern "C" void read_without_gil(int descriptor) {
    WithoutGil released;
    char byte;
    (void)!read(descriptor, &byte, 1);
}
"""


@pytest.fixture(scope="module")
def native_library(tmp_path_factory):
    compiler = shutil.which("g++") or pytest.skip("needs g++")
    library = tmp_path_factory.mktemp("native") / "native.so"
    subprocess.run([compiler, "-shared", "-fPIC", "-xc++", "-", "-o", library], input=NATIVE_CALL.encode(), check=True)
    return library


STUCK_UNTIL_TEARDOWN = """
import ctypes, types
importlib.import_module("_clusterrun_probe.side_threads").EXIT_WAIT_SECONDS = 0.01
native = ctypes.PyDLL(LIBRARY)
reader, writer = os.pipe()
stuck = threading.Event()

def call_torch():
    global thread
    thread = threading.get_native_id()
    stuck.set()
    native.read_without_gil(reader)

class Teardown:
    def __init__(self):
        self.path, self.writer = f"/proc/self/task/{thread}/stat", writer

    def state(self, open=os.open, read=os.read):
        return read(open(self.path, 0), 999).split(b") ")[-1][:1]

    def __del__(self, write=os.write, sleep=time.sleep):
        write(self.writer, b"x")  # which wakes the thread
        while self.state() != b"S":
            sleep(0.001)
        write(1, b"torn down")

if WHO == "sampler":
    group = type("Group", (), {"_get_sequence_number_for_group": staticmethod(call_torch)})()
    world = types.SimpleNamespace(pg_names={group: "0"})
    c10d = types.SimpleNamespace(GroupMember=types.SimpleNamespace(WORLD=group), _world=world)
    slot.world_size = 2
    sys.modules["torch.distributed.distributed_c10d"] = c10d
elif WHO == "ending":  # as the SIGTERM watcher does after a fit, with the last reference to that fit's tensors
    Tensor = type("Tensor", (), {"__del__": staticmethod(call_torch)})
    fit_ended = threading.Event()
    importlib.import_module("_clusterrun_probe.side_threads").SideThread(lambda _, held=Tensor(): fit_ended.wait())
    fit_ended.set()
else:
    program.offer_rescue(call_torch)
    slot.rescues_requested = 1
stuck.wait()
sys.modules["freed_in_teardown"] = Teardown()
sys.exit(3)
"""


@every_python
@pytest.mark.parametrize("who", ["sampler", "rescue", "ending"])
def test_a_thread_that_returns_from_torch_during_teardown_neither_aborts_nor_holds_up_the_exit(
    who, version, native_library, tmp_path
):
    code = f"LIBRARY = {str(native_library)!r}\nWHO = {who!r}" + SPED_UP + STUCK_UNTIL_TEARDOWN
    done, _ = run(code, tmp_path, python=python_of(version), status=3)
    assert (done.stdout, done.stderr) == ("torn down", "")


EXITS_DURING_A_RESCUE = """
import atexit, threading
saving, exiting = threading.Event(), threading.Event()

@atexit.register  # before the probe's own handlers, so it runs after them
def last_handler():
    for _ in sampling(3):
        time.sleep(0)
    exiting.set()
{}
def save():
    saving.set()
    exiting.wait()
    for _ in range(50):
        time.sleep(0.001)
    os.write(1, b"saved")

importlib.import_module("_clusterrun_probe.side_threads").EXIT_WAIT_SECONDS = 60
program.offer_rescue(save)
slot.rescues_requested = 1
saving.wait()
"""


@every_python
def test_sampling_lasts_through_the_exit_handlers_and_work_under_way_is_finished(version, tmp_path):
    done, _ = run(EXITS_DURING_A_RESCUE.format(SPED_UP), tmp_path, python=python_of(version))
    assert (done.stdout, done.stderr) == ("saved", "")


FORKS_DURING_A_RESCUE = """
import warnings
warnings.simplefilter("ignore")
importlib.import_module("_clusterrun_probe.side_threads").EXIT_WAIT_SECONDS = 3600
saving, forked = threading.Event(), threading.Event()
program.offer_rescue(lambda: (saving.set(), forked.wait()))
slot.rescues_requested = 1
saving.wait()
if os.fork() == 0:
    sys.exit(0)
print(os.wait()[1])
forked.set()
"""


@every_python
def test_a_forked_child_does_not_wait_for_its_parents_threads(version, tmp_path):
    done, _ = run(SPED_UP + FORKS_DURING_A_RESCUE, tmp_path, python=python_of(version))
    assert (done.stdout, done.stderr) == ("0\n", "")


DESTROYS_ITS_GROUP = """
import weakref, torch.distributed as dist
kept_alive = 0
for _ in range(10):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    alive = weakref.ref(dist.group.WORLD)
    asked = threading.Event()

    def slow_count(group):
        asked.set()
        time.sleep(0.005)
        return 0

    dist.ProcessGroup._get_sequence_number_for_group = slow_count
    asked.wait()
    dist.destroy_process_group()
    kept_alive += alive() is not None
print(kept_alive)
"""


def test_a_process_group_is_never_left_for_the_sampler_to_free(tmp_path):
    done, _ = run("import torch" + SPED_UP + DESTROYS_ITS_GROUP, tmp_path)
    assert done.stdout == "0\n"
