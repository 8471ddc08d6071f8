"""Times a step of PyTorch DDP over Gloo on 25 matrices of 1000 x 1000: the exchange and fused AdamW, less backward alone.

    ddp_step.py MEETING_FILE HOOK...   # one process per rank, under an MPI launcher; a hook is none, fp16 or powersgd:4

Rank 0 prints a JSON object for each hook.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook


class Matrices(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.randn(1000, 1000) for _ in range(25))
        self.gradients = [torch.randn(1000, 1000) * 1e-2 for _ in range(25)]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * sum(torch.dot(w.view(-1), g.view(-1)) for w, g in zip(self.weights, self.gradients))


def median_ms(work: Callable[[], None]) -> float:
    """After three runs that do not count, of which the PowerSGD hook sends two uncompressed."""
    times = []
    for _ in range(3 + 7):
        dist.barrier()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[3:])


def backward(model: torch.nn.Module) -> None:
    model.zero_grad()
    model(torch.ones(())).backward()


def step_ms(hook: str) -> float:
    # The PowerSGD hook's buckets wait for each other, so it is fastest with one.
    model = torch.nn.parallel.DistributedDataParallel(Matrices(), gradient_as_bucket_view=True,
                                                      bucket_cap_mb=200 if hook == "powersgd:4" else 25)
    if hook == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif hook == "powersgd:4":
        model.register_comm_hook(powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)
    elif hook != "none":
        sys.exit(f"there is no hook {hook}")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        backward(model)
        optimizer.step()

    return median_ms(step)


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(os.environ["PMI_RANK"]), world_size=int(os.environ["PMI_SIZE"]))
    alone = Matrices()
    backward_ms = median_ms(lambda: backward(alone))
    for hook in sys.argv[2:]:
        ms = step_ms(hook) - backward_ms
        if dist.get_rank() == 0:
            print(json.dumps({"work": hook, "ms": ms}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
