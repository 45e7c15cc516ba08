"""An ordinary DDP program on CUDA and NCCL, which knows nothing of clusterrun. Its argument says what happens."""

import contextlib
import os
import subprocess
import sys
import time

import torch
import torch.distributed as dist

WHAT = sys.argv[1] if os.environ["CLUSTERRUN_ATTEMPT"] == "1" else None
CYCLES_PER_SECOND = 2 * 10**9


def replay_whole_steps():
    """100 of them, for longer than any timeout."""
    net, x = torch.nn.Linear(4, 1).cuda(), torch.ones(2, 4, device="cuda")
    own = torch.optim.SGD(net.parameters(), lr=1e-3)
    with torch.cuda.stream(torch.cuda.Stream()):
        net(x).sum().backward()
    torch.cuda.synchronize()
    own.zero_grad()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        net(x).sum().backward()
        own.step()
    for _ in range(100):
        graph.replay()
        time.sleep(0.3)


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group("nccl")
last = dist.get_rank() == dist.get_world_size() - 1
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda())
forward = torch.compile(model) if WHAT == "healthy" else model
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for step in range(10):
    fault = WHAT if last and step == 5 else None
    if fault in ("oom_swallowed", "oom_skips_batch"):
        with contextlib.suppress(torch.OutOfMemoryError):
            torch.empty(2**40, device="cuda")
        time.sleep(10_000 * (fault == "oom_swallowed"))
        continue
    if fault == "endless_kernel":
        torch.cuda._sleep(1000 * CYCLES_PER_SECOND)
    if fault == "misses_a_collective":
        time.sleep(10_000)
    if WHAT == "child_evaluates" and step == 5:
        kernels = f"import torch; torch.cuda._sleep({30 * CYCLES_PER_SECOND}); torch.cuda.synchronize()"
        subprocess.run([sys.executable, "-c", kernels], check=True)
    if WHAT == "graphs" and step == 5:
        replay_whole_steps()
    if fault == "healthy":
        torch.cuda._sleep(12 * CYCLES_PER_SECOND)
        torch.cuda.synchronize()
    loss = forward(torch.ones(2 + (step > 7), 4, device="cuda")).sum()
    loss.item() if fault == "endless_kernel" else None
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, model.module.bias.item())
dist.barrier()
dist.destroy_process_group()
