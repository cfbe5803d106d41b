"""Prints the seconds of a step in PyTorch. Arguments: mlp or cnn; torch, hooks or ghost; steps.

The batches are cut from one tensor, so that Opacus's slow data loader does not count against it.
Its noise comes from PyTorch's fast generator, and not from the one of its secure mode.
"""

import statistics
import sys
import time
import warnings

import opacus
import torch
from torch import nn

warnings.simplefilter("ignore")
kind, mode, steps = sys.argv[1], sys.argv[2], int(sys.argv[3])
if kind == "mlp":
    hidden = [nn.Flatten(), nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()]
else:
    hidden = []
    for before, after in ((1, 32), (32, 64)):
        hidden += [nn.Conv2d(before, after, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()]
    hidden += [nn.Flatten(), nn.Linear(7 * 7 * 64, 512), nn.ReLU()]
model = nn.Sequential(*hidden, nn.Linear(200 if kind == "mlp" else 512, 10))
optimizer, criterion = torch.optim.SGD(model.parameters(), 0.05), nn.CrossEntropyLoss()
x, y = torch.rand(10_000, 1, 28, 28), torch.randint(10, (10_000,))
if mode != "torch":
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 256)
    model, optimizer, *others = opacus.PrivacyEngine().make_private(
        module=model, optimizer=optimizer, criterion=criterion, data_loader=loader,
        noise_multiplier=1.0, max_grad_norm=1.0, grad_sample_mode=mode,
    )  # fmt: skip
    criterion = others[0] if mode == "ghost" else criterion

rounds, steps = [], min(steps, 4) if mode == "hooks" else steps  # That mode is by far the slowest.
for _ in range(7):
    started = time.perf_counter()
    for rows in torch.randint(len(x), (steps, 256)):
        optimizer.zero_grad()
        criterion(model(x[rows]), y[rows]).backward()
        optimizer.step()
    rounds.append(time.perf_counter() - started)
print(statistics.median(rounds[1:]) / steps)
