"""What the probe sees of errors, loops, graphs and loaders."""

import sys

import pytest

from clusterrun.probe.agent import Agent
from clusterrun.probe.steps import training_loop
from clusterrun.probe.steps.graphs import Graphs
from tests.probe.programs import VERSIONS, python_of, run

CATCHES_ERRORS = """
import copy, pickle, threading
from _clusterrun_probe import new_errors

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


LOOPS = """
import sys, traceback
from _clusterrun_probe import training_loop

def backward():
    global calls
    calls = training_loop.calls_in_progress()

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
        calls = training_loop.calls_in_progress()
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
