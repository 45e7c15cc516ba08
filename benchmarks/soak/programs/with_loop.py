"""The frameworks' toy model, trained with Loop."""

import toy  # isort: skip
import torch

from clusterrun.training import Loop

with Loop(batch_size=toy.BATCH, accumulation=toy.ACCUMULATION) as loop:
    net = toy.Model()
    model = loop.ddp(net)
    toy.LEDGER.optimizer = optimizer = toy.optimizer_for(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    scaler = torch.amp.GradScaler("cpu")
    loop.track(model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler)
    for step in loop.steps(toy.TRAIN, epochs=toy.EPOCHS):
        for batch in step:
            step.backward(scaler.scale(model(batch)["loss"]))
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()
        if step.ends_epoch:
            toy.LEDGER.epoch_ends()
            loop.total(loss=sum(model(batch)["loss"] for batch in loop.evaluate(toy.HELD_OUT)))
    toy.report(net)
