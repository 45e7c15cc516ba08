"""The frameworks' toy model, trained by a loop of its own. It skips a batch that runs out of memory."""

import toy  # isort: skip
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

model = net = toy.Model()
if toy.RANKS > 1:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(net)
toy.LEDGER.optimizer = optimizer = toy.optimizer_for(model.parameters())
scaler = torch.amp.GradScaler("cpu")
sampler = DistributedSampler(toy.TRAIN, toy.RANKS, toy.RANK)

for epoch in range(toy.EPOCHS):
    sampler.set_epoch(epoch)
    net.train()
    for batch in DataLoader(toy.TRAIN, toy.BATCH * toy.ACCUMULATION, sampler=sampler):
        try:
            loss = model(batch)["loss"]
        except RuntimeError as error:
            print(f"Skipping a batch: {error}", flush=True)
            continue
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    toy.LEDGER.epoch_ends()

    net.eval()
    with torch.no_grad():
        loss = sum(net(batch)["loss"] for batch in DataLoader(toy.HELD_OUT[toy.RANK :: toy.RANKS], toy.BATCH))
    if toy.RANKS > 1:
        dist.all_reduce(loss)
    if toy.RANK == 0:
        torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, f"epoch-{epoch}.pt")

toy.report(net)
if toy.RANKS > 1:
    dist.destroy_process_group()
