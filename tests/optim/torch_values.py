"""Prints torch_values.hpp, with a Python that has PyTorch."""

import torch
from torch import optim
from torch.optim import lr_scheduler as schedule

OPTIMIZERS = {
    "sgd": lambda w: optim.SGD(w, lr=0.05, momentum=0.9, dampening=0.25, weight_decay=0.01),
    "nesterov": lambda w: optim.SGD(w, lr=0.05, momentum=0.9, nesterov=True),
    "adam": lambda w: optim.Adam(w, lr=0.01, weight_decay=0.1, amsgrad=True),
    "adamw": optim.AdamW,
    "rmsprop": optim.RMSprop,
    "rmsprop with momentum": lambda w: optim.RMSprop(w, alpha=0.9, eps=1e-3, weight_decay=0.1, momentum=0.5),
    "rmsprop centered": lambda w: optim.RMSprop(w, centered=True),
    "nadam": optim.NAdam,
    "nadam with decay": lambda w: optim.NAdam(w, lr=0.01, weight_decay=0.1, momentum_decay=0.5),
    "nadam decoupled": lambda w: optim.NAdam(w, betas=(0.99, 0.9), weight_decay=0.5, decoupled_weight_decay=True),
    "adagrad": optim.Adagrad,
    "adagrad with all": lambda w: optim.Adagrad(w, 0.1, 0.05, 0.1, 0.5, 1e-2),
}
MUON = {
    "wide": ((4, 9), optim.Muon),
    "tall": ((9, 4), lambda w: optim.Muon(w, lr=0.02, momentum=0.8, nesterov=False, adjust_lr_fn="match_rms_adamw")),
}
SCHEDULES = {
    "multi-step": lambda o: schedule.MultiStepLR(o, [3, 7], 0.5),
    "exponential": lambda o: schedule.ExponentialLR(o, 0.9),
    "steps": lambda o: schedule.StepLR(o, 4, 0.5),
    "polynomial": lambda o: schedule.PolynomialLR(o, 15, 2),
    "cosine": lambda o: schedule.CosineAnnealingLR(o, 15, 0.1),
    "restarts": lambda o: schedule.CosineAnnealingWarmRestarts(o, 4, eta_min=0.1),
    "growing restarts": lambda o: schedule.CosineAnnealingWarmRestarts(o, 2, 2),
    "warm-up, then cosine": lambda o: schedule.SequentialLR(o, [schedule.LinearLR(o, 0.2, 1, 5), schedule.CosineAnnealingLR(o, 10)], [5]),
    "warm-up times exponential": lambda o: schedule.ChainedScheduler([schedule.LinearLR(o, 0.2, 1, 5), schedule.ExponentialLR(o, 0.9)]),
}


def weights(make):
    i = torch.arange(5)
    w = ((i * 53 % 41 - 20) / 16).requires_grad_()
    optimizer = make([w])
    for t in range(1, 101):
        w.grad = ((37 * i + 101 * t + 13 * i * t) % 201 - 100) / (128 if t < 10 else 1024)
        optimizer.step()
        if t in (1, 10, 100):
            yield from w.tolist()


def matrix(case):
    shape, make = case
    i = torch.arange(36).view(shape)
    w = torch.zeros(shape, requires_grad=True)
    optimizer = make([w])
    for t in range(1, 21):
        w.grad = ((37 * i * i + 101 * t + 13 * i * t) % 201 - 100) / 128
        optimizer.step()
    return w.flatten().tolist()


def factors(make):
    optimizer = optim.SGD([torch.zeros(1)], lr=1)
    scheduler = make(optimizer)
    for _ in range(15):
        yield scheduler.get_last_lr()[0]
        optimizer.step()
        scheduler.step()


def table(name, comment, values_of, makers):
    rows = "".join(f'    {{"{key}", {{{", ".join(f"{x:.9g}" for x in values_of(make))}}}}},\n' for key, make in makers.items())
    return f"/// {comment}\ninline const Table {name}{{\n{rows}}};\n"


print(f"""#pragma once

// Made by torch_values.py with PyTorch {torch.__version__}.

#include <map>
#include <string>
#include <vector>

// clang-format off
namespace torch_values {{

using Table = std::map<std::string, std::vector<double>>;

{table("weights", "Five weights after 1, 10 and 100 steps.", weights, OPTIMIZERS)}
{table("muon", "A matrix of zeros after 20 steps.", matrix, MUON)}
{table("factors", "At each of 15 steps.", factors, SCHEDULES)}
}}  // namespace torch_values""")
