"""Times PyTorch's all-reduce of floats over Gloo.

    gloo_all_reduce.py MEETING_FILE MEGABYTES IDLE_SECONDS ROUNDS   # one process per rank, under an MPI launcher

Rank 0 prints the median of the slowest rank's times as JSON. A first round does not count.
"""

import json
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist


def main() -> None:
    megabytes, idle, rounds = map(float, sys.argv[2:])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(os.environ["PMI_RANK"]), world_size=int(os.environ["PMI_SIZE"]))
    data = torch.zeros(int(megabytes * 1e6) // 4)
    times = torch.zeros(1 + int(rounds))
    for number in range(len(times)):
        time.sleep(idle)
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(data)
        times[number] = time.perf_counter() - start
    dist.all_reduce(times, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(json.dumps({"gloo": 1e3 * statistics.median(times[1:].tolist())}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
