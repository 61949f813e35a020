"""Importing this lets FSDP2 train on CPUs in old releases of torch, which left that for GPUs."""

import torch
import torch.distributed as dist


def _with_averages(collective):
    def reduce(*arguments, op=dist.ReduceOp.SUM, group=None, **options):
        if op != dist.ReduceOp.AVG:
            return collective(*arguments, op=op, group=group, **options)
        collective(*arguments, group=group, **options)
        options.get("output", next(iter(arguments), None)).div_(dist.get_world_size(group))
        return None

    return reduce


if not hasattr(torch.cpu.Stream, "record_event"):
    torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: None
    dist.reduce_scatter_tensor = _with_averages(dist.reduce_scatter_tensor)
