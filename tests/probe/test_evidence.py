"""What the probe sees of errors, loops, graphs and loaders."""

import sys

import pytest

from clusterrun.probe.agent import Agent
from clusterrun.probe.steps import training_loop
from clusterrun.probe.steps.graphs import Graphs
from tests.probe.programs import VERSIONS, python_of, run

CATCHES_ERRORS = """
import copy, pickle, threading
from _clusterrun_probe.failures import new_errors

seen = []
assert new_errors.watch(lambda error: error in seen or seen.append(error))

class Own(RuntimeError):
    pass

def fail(error):
    try:
        raise error()
    except Exception:
        pass

def from_c():
    table = {1: 1}
    for key in table:
        table[key + 1] = 1

fail(from_c)
thread = threading.Thread(target=fail, args=[lambda: Own("on a thread", 2)])
thread.start(), thread.join()
fail(lambda: ValueError("no"))
print([type(error).__name__ for error in seen])

assert pickle.loads(pickle.dumps(seen[1])).args == copy.copy(seen[1]).args == ("on a thread", 2)
try:
    RuntimeError.anything = 1
except TypeError:
    print("still immutable")
"""


@pytest.mark.parametrize("version", VERSIONS)
def test_a_runtime_error_that_is_caught_at_once_is_seen(tmp_path, version):
    done, _ = run(CATCHES_ERRORS, tmp_path, python=python_of(version))
    assert done.stdout.splitlines() == ["['RuntimeError', 'Own']", "still immutable"]


RAISES_IN_COMPILED_CODE = """
import contextlib, sys, torch
from torch._dynamo.utils import counters

class Unsupported(RuntimeError):
    pass

def falls_back(x):
    try:
        raise Unsupported("no fast path")
    except Unsupported:
        return x + 1

torch.compiler.reset()
compiled = torch.compile(falls_back, backend="eager", fullgraph=True)
print(*(compiled(torch.ones(1)).item() for _ in range(3)), counters["stats"]["unique_graphs"])
with contextlib.suppress(RuntimeError):
    torch.empty(1 << 50)
"""


def test_compiled_code_may_raise_and_catch_and_errors_are_still_seen_after_it(tmp_path):
    done, (slot,) = run(RAISES_IN_COMPILED_CODE, tmp_path)
    assert (done.stdout, slot.oom_errors) == ("2.0 2.0 2.0 1\n", 1)


OOMS = """
import contextlib, mmap, sys, threading, torch
slot = sys._clusterrun_agent_1.slot
assert threading.Condition.wait.__code__.co_filename.endswith("threading.py")

def errors_after(fail):
    before = slot.oom_errors
    with contextlib.suppress(Exception):
        fail()
    print(slot.oom_errors - before)

def passed_on():
    try:
        torch.empty(1 << 50)
    except RuntimeError as error:
        raise RuntimeError(f"in layer 3: {error}") from error

def raising(error):
    raise error

errors_after(lambda: torch.empty(1 << 50))
errors_after(passed_on)
errors_after(lambda: raising(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`")))
errors_after(lambda: mmap.mmap(-1, 1 << 50))
errors_after(lambda: raising(RuntimeError("no audio for 'he recited it out of memory'")))
"""


def test_each_failed_allocation_counts_once_and_nothing_else_does(tmp_path):
    assert run(OOMS, tmp_path)[0].stdout.split() == ["1", "1", "1", "0", "0"]


STAYS_IN_THE_PASS_THAT_FAILED = """
import contextlib, sys, time, torch
slot = sys._clusterrun_agent_1.slot

class Model(torch.nn.Module):
    def forward(self, fails):
        with contextlib.suppress(RuntimeError):
            torch.empty(fails << 50)
        last = slot.samples + 3
        while slot.samples < last:
            time.sleep(0.01)
        print(slot.oom_unanswered)

torch.ones(1, requires_grad=True).backward()
Model()(fails=True)
Model()(fails=False)
"""


def test_only_a_forward_pass_that_begins_after_an_oom_shows_that_the_rank_went_on(tmp_path):
    assert run(STAYS_IN_THE_PASS_THAT_FAILED, tmp_path)[0].stdout.split() == ["True", "False"]


LOOPS = """
import sys, traceback
from _clusterrun_probe.steps import training_loop

def backward():
    global calls
    calls = training_loop.calls_to(sys._getframe())

def look(name):
    frames = traceback.walk_stack(sys._getframe())
    stack = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]
    print(name, training_loop.has_left(calls, stack))

def one_epoch():
    for batch in range(2):
        backward()
        look("step")
    look("epoch")

def main():
    epoch = 0
    while True:
        one_epoch()
        epoch += 1
        if epoch == 1:
            try:
                raise KeyError
            except KeyError:
                look("handler")
            look("last")
        if epoch:
            break
    look("after")

main()
look("outside")
backward()
look("never in a loop")
"""


@pytest.mark.parametrize("version", VERSIONS)
def test_a_rank_has_left_the_loop_only_once_it_is_outside_the_outermost(tmp_path, version):
    done, _ = run(LOOPS, tmp_path, python=python_of(version))
    assert [line.split()[0] for line in done.stdout.splitlines() if line.endswith("True")] == ["after", "outside"]


def test_another_threads_stack_has_left_nothing():
    for _ in range(1):
        calls = training_loop.calls_to(sys._getframe())
    assert not training_loop.has_left(calls, [(sys.executable, 1, "run")])


def test_a_graphs_replay_is_progress_and_a_step_if_it_holds_the_optimizers():
    """A stand-in for the class, which can't be made without a GPU. tests/local/test_gpu.py has the real one."""
    graph_class = type("Graph", (), dict.fromkeys(("capture_begin", "capture_end", "replay"), lambda _: None))
    agent = Agent()
    graphs = Graphs(agent)
    graphs.install(graph_class)
    whole, part = graph_class(), graph_class()
    whole.capture_begin()
    assert graphs.takes_the_step()
    whole.capture_end()
    assert not graphs.takes_the_step()
    for graph in (whole, part, whole):
        graph.replay()
    assert (agent.slot.steps, agent.slot.progress) == (2, 3)


LOADERS = """
import contextlib, sys, torch
from torch.utils.data import DataLoader
model = torch.nn.Linear(1, 1)
training = DataLoader(torch.ones(40, 1), 4, num_workers={workers}, persistent_workers={workers} > 0)
for epoch in range(2):
    for number, x in enumerate(training):
        if (epoch, number) == (1, 6):
            with contextlib.suppress(RuntimeError), torch.no_grad():  # a frozen encoder
                torch.empty(1 << 50)
            sys.exit()
        model(x).sum().backward()
    for x in DataLoader(torch.ones(6, 1), 2):
        with torch.no_grad():
            model(x)
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_training_batches_are_counted_apart_and_the_failing_ones_samples_are_known(tmp_path, workers):
    _, (slot,) = run(LOADERS.format(workers=workers), tmp_path)
    assert (slot.batches, slot.training_batches, slot.epoch_batches, slot.epoch_length) == (20, 17, 7, 10)
    assert (slot.read("oom_samples"), slot.oom_outside_training) == ("24 25 26 27", 0)


SAMPLER_OF_DATA = """
import gc, torch, weakref
from torch.utils.data import DataLoader

class Passes(torch.utils.data.Dataset):
    def __getitem__(self, audio):
        return len(audio)

alive = weakref.WeakSet()

def sampler():
    for _ in range(20):
        alive.add(audio := torch.ones(3))
        yield audio

for _ in DataLoader(Passes(), batch_size=None, sampler=sampler()):
    gc.collect()
    assert len(alive) == 1
"""


def test_data_that_a_sampler_yields_is_not_kept_alive(tmp_path):
    assert run(SAMPLER_OF_DATA, tmp_path)[1][0].batches == 20


NATIVE_HANDLER = """
import ctypes, os, signal
libc = ctypes.CDLL(None)
libc.signal(signal.SIGSEGV, libc.getpid)  # any native function that returns, as a JVM's handler does
import torch
torch.ones(1, requires_grad=True).backward()
os.kill(os.getpid(), signal.SIGSEGV)
print("alive")
"""


def test_a_native_handler_for_crashes_stays_in_charge(tmp_path):
    done, (slot,) = run(NATIVE_HANDLER, tmp_path)
    assert (done.stdout, slot.backwards) == ("alive\n", 1)
    assert not any("Fatal" in file.read_text("latin-1") for file in (tmp_path / "channel").iterdir())


EXIT_AS_AN_ATTRIBUTE = """
import pickle, sys, torch
torch.ones(1, requires_grad=True).backward()

class Tool:
    stop = sys.exit

assert pickle.loads(pickle.dumps(sys.exit)) is sys.exit
try:
    open("no such file")
except OSError:
    Tool().stop(3)
"""


def test_an_exit_function_behaves_like_the_built_in_one(tmp_path):
    _, (slot,) = run(EXIT_AS_AN_ATTRIBUTE, tmp_path, status=3)
    assert slot.exited_in_a_handler and "program.py:12" in slot.read("exit_stack")


A_WAIT_IN_EVERY_STEP = """
import time, torch
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    output = model(torch.ones(1))
    time.sleep(0.3)  # for a reward from a server
    output.backward()
    optimizer.step()
"""


def test_the_pass_before_the_first_known_step_is_timed(tmp_path):
    assert run(A_WAIT_IN_EVERY_STEP, tmp_path)[1][0].first_pass_ms >= 300
