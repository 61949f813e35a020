"""A trial's worker: one for each GPU, or one on the CPU. It runs only in a probe."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from ckpt.launcher.board import serve
from ckpt.launcher.rendezvous import Address
from ckpt.preflight import trials
from ckpt.preflight.messages import Order, Seat, Trial
from slurm_hooks.core.processes import die_with_parent
from slurm_hooks.health.probes import Measurement


def count() -> list[Measurement]:
    gpus = torch.cuda.device_count()
    model = torch.cuda.get_device_name(0) if gpus else "CPU"
    return [Measurement(str(torch.__version__), {"gpus": gpus}, model)]


class Worker(NamedTuple):
    number: int
    gpus: int  # of this node
    address: str  # node.address

    @property
    def name(self) -> str:
        return f"device cuda:{self.number}" if self.gpus else "device cpu"

    def run(self, order: Order) -> list[Measurement]:
        die_with_parent()
        torch.set_num_threads(1)
        device = torch.device("cuda", self.number) if self.gpus else torch.device("cpu")
        if self.gpus:
            torch.cuda.set_device(device)
        if not order.seat:
            return [Measurement(self.name, trials.multiply(device))]
        with self._group(order.seat, device, timedelta(seconds=order.timeout)):
            if order.trial is Trial.ALL_REDUCE:
                values = trials.all_reduce(device)
            else:
                values = trials.save_and_restore(device, order.folder, order.bytes_per_rank)
        return [Measurement(self.name, values)]

    @contextmanager
    def _group(self, seat: Seat, device: torch.device, timeout: timedelta) -> Iterator[None]:
        """It is never destroyed, which can hang. The process ends with the trial."""
        rank, server = seat.first_rank + self.number, None
        if rank == 0:
            endpoint, listener = Address(seat.host, bool(self.address)).listen(seat.port)
            server = serve(endpoint, listener.detach())
        # torch's own timeouts come after the probe's, which says more plainly what has happened.
        store = dist.TCPStore(seat.host, seat.port, timeout=2 * timeout, wait_for_workers=False)
        dist.init_process_group(
            "nccl" if self.gpus else "gloo",
            store=store,
            rank=rank,
            world_size=seat.size,
            timeout=2 * timeout,
            device_id=device if self.gpus else None,
        )
        yield
        # A rank that left early would break the last collective of the others.
        if store.add("done", 1) == seat.size:
            store.set("all done", "")
        with suppress(dist.DistError):  # rank 0 has seen it first, and taken the store away
            store.wait(["all done"])
        del server
