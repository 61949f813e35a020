"""Prints the seconds of a backward pass and a step on two numbers, for benchmarks/launcher.py."""

import timeit

import torch
import torch.distributed as dist

dist.init_process_group("gloo")  # with a second rank, the observer also times backward passes
first, last = (torch.ones(1, requires_grad=True) for _ in range(2))
optimizer = torch.optim.SGD([first, last], lr=0)


def step() -> None:
    (first + last).backward()
    optimizer.step()


if dist.get_rank() == 0:
    print(min(timeit.repeat(step, number=1000, repeat=20)) / 1000)
dist.barrier()
