"""The probe in a program's own interpreter, loaded as a worker loads it."""

import json

import pytest

from clusterrun.probe.durations import format_duration, parse_duration
from tests.probe.programs import python_of, run

EVERYTHING = """
import importlib.util, json, pickle, random, threading, warnings
assert importlib.util.find_spec("torch")
import torch
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0), random.seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
optimizers = [torch.optim.AdamW(model[0].parameters()), torch.optim.SGD(model[2].parameters(), lr=0.1)]

def step(forward, x):
    forward(x).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()

whole_model = torch.compile(model, backend="aot_eager", fullgraph=True)
whole_step = torch.compile(step, backend="eager")
with warnings.catch_warnings(record=True) as warned:
    for x in torch.utils.data.DataLoader(torch.randn(12, 4), batch_size=4, shuffle=True, num_workers=1):
        step(torch.nn.DataParallel(model), x)
        step(lambda x: checkpoint(model, x.clone().requires_grad_(), use_reentrant=True), x)
        step(whole_model, x)
        whole_step(model, x)
torch.save(model, "whole.pt")
torch.load("whole.pt", weights_only=False)
pickle.dumps([torch.save, torch.load, torch.autograd.backward])
torch.jit.script(model)
print(json.dumps({
    "weights": [p.tolist() for p in model.parameters()],
    "random": [torch.rand(1).item(), random.random()],
    "graphs": counters["stats"]["unique_graphs"],
    "warnings": sorted({str(w.message)[:60] for w in warned}),
    "threads": [t.name for t in threading.enumerate() if not t.daemon],
    "loader": type(torch.__loader__).__name__,
}))
"""


def test_it_counts_steps_and_changes_no_result_even_under_torch_compile(tmp_path):
    plain, _ = run(EVERYTHING, tmp_path, probed=False)
    probed, (slot,) = run(EVERYTHING, tmp_path)
    assert json.loads(probed.stdout) == json.loads(plain.stdout)
    # A compiled optimizer runs no hook, so there the backward pass alone shows the progress.
    assert (slot.backwards, slot.steps, slot.batches, slot.saves, slot.loads, slot.ooms) == (12, 9, 3, 1, 1, 0)


GROWS_ITS_BATCHES = """
import json, sys, torch
slot = sys._clusterrun_agent_1.slot
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

def epoch(batch_size):
    for number, x in enumerate(torch.utils.data.DataLoader(torch.ones(100 * batch_size, 2), batch_size), 1):
        model(x).sum().backward()
        if number % 2 == 0:
            optimizer.step()

while slot.optimizer_steps < 400:
    epoch(2)
while json.loads(slot.read("seen_batches"))["samples"] == 2:
    epoch(5)
"""


def test_it_goes_on_measuring_whole_steps_when_they_are_too_quick_to_measure_all(tmp_path):
    _, (slot,) = run(GROWS_ITS_BATCHES, tmp_path)
    seen = json.loads(slot.read("seen_batches"))
    assert (seen["samples"], seen["batches_in_a_step"], seen["passes_in_a_step"]) == (5, 2, 2)


COMPILES_ON_AUTOGRADS_THREAD = """
import sys, threading, time, torch
slot = sys._clusterrun_agent_1.slot
exec(compile('''
def compile_fx():
    samples = slot.samples
    while slot.samples < samples + 6:
        time.sleep(0.01)
    print(slot.read("activity"), repr(slot.read("call")))
''', "torch/_inductor/compile_fx.py", "exec"))

class Nested(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())

    @staticmethod
    def backward(context, gradient):
        if threading.get_ident() == threading.main_thread().ident:  # deep enough, autograd takes a thread, as on a GPU
            with torch.enable_grad():
                Nested.apply(torch.ones((), requires_grad=True)).backward()
        else:
            compile_fx()
        return gradient

Nested.apply(torch.ones((), requires_grad=True)).backward()
"""


def test_a_backward_pass_that_compiles_on_another_thread_is_not_waiting_for_its_peers(tmp_path):
    assert run(COMPILES_ON_AUTOGRADS_THREAD, tmp_path)[0].stdout == "compile ''\n"


def test_it_sees_a_swallowed_host_allocation_failure_that_a_wait_follows_at_once(tmp_path):
    code = """
import contextlib, sys, threading, torch
sys.setswitchinterval(60)  # the sampler must not get a look in between
with contextlib.suppress(RuntimeError):
    torch.empty(1 << 50)
threading.Event().wait(0.01)
"""
    _, (slot,) = run(code, tmp_path)
    assert slot.ooms == 1


def test_a_rank_is_known_from_its_first_step_on_though_the_sampler_has_had_no_look(tmp_path):
    code = """
import sys, torch, torch.distributed as dist
sys._clusterrun_agent_1.slot.write("activity", "unseen")  # which stops the sampler
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
torch.ones((), requires_grad=True).backward()
"""
    _, (slot,) = run(code, tmp_path)
    assert (slot.rank, slot.world_size) == (0, 1)


def test_it_chains_to_an_existing_sitecustomize_and_ignores_programs_without_torch(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("OWNER = 'the site'")
    done, found = run("import sitecustomize; print(sitecustomize.OWNER)", tmp_path, path=[tmp_path / "site"])
    assert (done.stdout, done.stderr, found) == ("the site\n", "", [])


def test_it_stands_aside_from_a_torch_that_it_does_not_understand(tmp_path):
    (tmp_path / "torch.py").write_text("")
    done, (slot,) = run("import torch; print('trained')", tmp_path)
    assert done.stdout == "trained\n"
    assert "The probe failed" in done.stderr
    assert "The probe failed" in slot.read("notes")
    assert slot.read("activity") == "unseen"


def test_it_stands_aside_without_its_channel(tmp_path):
    done, _ = run("import os; os.rmdir('channel'); import clusterrun; clusterrun.beat(); print('trained')", tmp_path)
    assert done.stdout == "trained\n"
    assert "The probe failed" in done.stderr


def test_beat_and_phase_are_harmless_outside_a_run(tmp_path):
    code = "import sys, clusterrun\nwith clusterrun.phase('a', '2h'): clusterrun.beat()\nprint('torch' in sys.modules)"
    done, found = run(code, tmp_path, probed=False)
    assert (done.stdout, done.stderr, found) == ("False\n", "", [])


def test_the_interpreters_teardown_is_not_taken_for_a_step(tmp_path):
    code = """
import time
from clusterrun.probe import program
program.inside_step(True)
while program._agent.slot.read("activity") != "step":
    time.sleep(0.01)
"""
    _, (slot,) = run(code, tmp_path)
    assert slot.read("activity") == "exiting"


def test_it_loads_in_python_3_8_without_clusterrun(tmp_path):
    code = """
import importlib, importlib.util, time
assert importlib.util.find_spec("clusterrun") is None
program = importlib.import_module("_clusterrun_probe.program")
with program.phase("scoring", timeout="1h30m"):
    program.beat(7)
    while not program._agent.slot.stack:
        time.sleep(0.01)
"""
    done, (slot,) = run(code, tmp_path, python=python_of("3.8"))
    assert (done.stderr, slot.position) == ("", 7)
    assert "program.py" in slot.read("stack")


@pytest.mark.parametrize(
    ("text", "seconds"), [("0.5s", 0.5), ("90s", 90), ("15m", 900), ("1h30m", 5400), ("2d", 172800)]
)
def test_durations_read_and_print_alike(text, seconds):
    assert (parse_duration(text), format_duration(seconds)) == (seconds, text)


@pytest.mark.parametrize("text", ["", "-1s", "soon", "5 parsecs", "nan", "1e9", "1mss"])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(text)


RESCUE_WITHOUT_MEMORY = """
import resource, time
from clusterrun.probe import program
from clusterrun.probe.agent import shared_agent

slot, saved = shared_agent().slot, []
while not slot.samples:
    time.sleep(0.001)
program.offer_rescue(lambda: saved.append(True))
resource.setrlimit(resource.RLIMIT_DATA, (1, resource.RLIM_INFINITY))
slot.rescues_requested = 1
while not slot.rescues_answered and slot.read("activity") != "unseen":
    time.sleep(0.001)
resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)
print(saved)
"""


def test_a_rescue_works_when_memory_runs_out_the_moment_it_is_offered(tmp_path):
    done, _ = run(RESCUE_WITHOUT_MEMORY, tmp_path)
    assert (done.stdout, done.stderr) == ("[True]\n", "")


BESIDE_AN_OLDER_PROBE = """
from clusterrun.probe import program
from clusterrun.probe.agent import shared_agent

agent = shared_agent()
del agent.rescue_requests  # an older probe lacks it, and calls agent.rescue from a thread of its own
program.offer_rescue(lambda: print("saved"))
agent.rescue()
"""


def test_a_rescue_can_be_offered_to_an_older_probe_that_the_worker_injected(tmp_path):
    done, _ = run(BESIDE_AN_OLDER_PROBE, tmp_path)
    assert (done.stdout, done.stderr) == ("saved\n", "")
