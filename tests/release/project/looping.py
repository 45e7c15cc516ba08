"""Two epochs with Loop on two ranks. Writes each step's samples, and the final weights, to `result-RANK.json`.

While `leak` exists, rank 1 swallows an out-of-memory error at a batch above 4. While `hold` exists, steps are slow.
"""

import gc

gc.disable()  # collections take a quarter of torch's import
import json  # noqa: E402
import threading  # noqa: E402
import time  # noqa: E402
from pathlib import Path  # noqa: E402

import torch  # noqa: E402

from clusterrun.training import Loop  # noqa: E402

inputs = torch.arange(100 * 3.0).reshape(100, 3).sin()
dataset = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
samples = {}

with Loop(batch_size=8) as loop:
    line = torch.nn.Linear(3, 1, bias=False)
    torch.nn.init.zeros_(line.weight)
    model = loop.ddp(line)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loop.track(model=model, optimizer=optimizer, scheduler=scheduler)
    for step in loop.steps(dataset, epochs=2, seed=0):
        for x, y in step:
            loss = torch.nn.functional.mse_loss(model(x), y)
            if Path("leak").exists() and (loop.rank, step.number) == (1, 4) and loop.batch_size > 4:
                try:
                    torch.empty(2**60, dtype=torch.uint8)
                except RuntimeError:
                    threading.Event().wait()
            step.backward(loss)
            samples.setdefault(step.number, []).extend(step.indices)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        loop.log(loss=loss.item())
        if Path("hold").exists() or Path("leak").exists():
            time.sleep(0.5)

result = {
    "samples": samples,
    "weights": line.weight.flatten().tolist(),
    "resumed_step": loop.resumed_step,
    "attributes": {
        "Loop": [name for name in dir(loop) if not name.startswith("_")],
        "Step": [name for name in dir(step) if not name.startswith("_")],
    },
}
Path(f"result-{loop.rank}.json").write_text(json.dumps(result))
gc.freeze()
