"""Times the stall of PyTorch's async_save on the job of checkpoint_bench: torchrun --nproc-per-node 2 torch_async_save.py FOLDER"""

import shutil
import sys
import tempfile
import time
from statistics import median

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

TENSORS, LENGTH = 250, 1_000_000


def main() -> None:
    dist.init_process_group("gloo")
    torch.set_num_threads(1)
    rank = dist.get_rank()
    folder = [tempfile.mkdtemp(dir=sys.argv[1]) if rank == 0 else ""]
    dist.broadcast_object_list(folder)
    # As under ZeRO-1, each rank has all weights, and the moments of half of them.
    state = {f"layers.{i}.weight": torch.ones(LENGTH) for i in range(TENSORS)}
    state |= {f"{name}.{i}": torch.ones(LENGTH) for name in ("exp_avg", "exp_avg_sq") for i in range(rank, TENSORS, dist.get_world_size())}
    # Its cache of the staged state is off, since that pins memory, which takes a GPU.
    writer = dcp.FileSystemWriter(folder[0])
    stalls, totals = [], []
    for _ in range(4):
        dist.barrier()
        start = time.perf_counter()
        saving = dcp.async_save(state, storage_writer=writer)
        stalls.append(time.perf_counter() - start)
        saving.result()
        totals.append(time.perf_counter() - start)
    slowest = torch.tensor(stalls)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    if rank == 0:
        print(f"a stall of {median(slowest[1:].tolist()):.2f} s; the first {slowest[0]:.2f} s; written after {median(totals):.2f} s")
        shutil.rmtree(folder[0])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
