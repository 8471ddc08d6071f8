"""gradwire-train's default job under PyTorch DDP on Gloo. Started by race_ddp, once per rank."""

import gzip
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

EPOCHS, RANKS, BATCH = 5, 2, 64


def load(folder, part):
    def read(name, header):
        with gzip.open(f"{folder}/{part}-{name}-ubyte.gz") as file:
            return torch.from_numpy(np.frombuffer(file.read(), np.uint8, offset=header).copy())

    return (read("images-idx3", 16).view(-1, 784) / 255 - 0.286) / 0.353, read("labels-idx1", 8).long()


def main(folder, meeting_file, rank):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    (images, labels), (test_images, test_labels) = load(folder, "train"), load(folder, "t10k")
    steps = len(labels) // (RANKS * BATCH)
    net = torch.nn.Sequential(torch.nn.Linear(784, 512), torch.nn.ReLU(), torch.nn.Linear(512, 256), torch.nn.ReLU(),
                              torch.nn.Linear(256, 10))
    optimizer = torch.optim.SGD(net.parameters(), 0.05, 0.9, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * steps)
    dist.init_process_group("gloo", f"file://{meeting_file}", rank=rank, world_size=RANKS)
    ddp = torch.nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)

    start = time.perf_counter()
    for _ in range(EPOCHS):
        for batches in torch.randperm(len(labels))[: steps * RANKS * BATCH].view(steps, RANKS, BATCH):
            optimizer.zero_grad()
            F.cross_entropy(ddp(images[batches[rank]]), labels[batches[rank]]).backward()
            optimizer.step()
            schedule.step()
    seconds = time.perf_counter() - start
    print(seconds, (net(test_images).argmax(1) == test_labels).float().mean().item())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
