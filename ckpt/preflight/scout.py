"""`python -m` this on a node. It answers each order on its input, and ends when that is closed.

Whatever may hang runs in a probe, which is forked after torch is imported and before CUDA starts.
So each trial has new processes and a new group, and inherits nothing from one that has failed.
"""

import importlib
import os
import select
import signal
import socket
import sys
from collections.abc import Sequence
from functools import partial

import msgspec

from ckpt.launcher.environment import defaults_for_all
from ckpt.preflight import surroundings
from ckpt.preflight.hardware import Hardware
from ckpt.preflight.messages import MARK, Order, Reply, Surroundings, Trial
from slurm_hooks.core.config import Config, load_config
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.findings import Finding, Verdict
from slurm_hooks.core.processes import kill_descendants
from slurm_hooks.health.probes import Measurement, Probe, Reading, collect

_SECONDS_TO_DIE = 5


class Scout:
    def __init__(self, config: Config, first: Order) -> None:
        self._hardware = Hardware(config, first.share, _is_wanted)
        self._address = config.node.address
        self._gpus = 0  # that torch sees
        self._reserved: list[socket.socket] = []

    def obey(self, order: Order) -> Reply:
        readings = self._read(order)
        kill_descendants(_SECONDS_TO_DIE)  # so that the next trial finds the GPUs empty
        return Reply(
            [reading for reading in readings if isinstance(reading, Finding)],
            [reading for reading in readings if isinstance(reading, Measurement)],
            self._look_around(order) if order.trial is Trial.HARDWARE else None,
            self._address or socket.gethostname(),
            self._reserve_port(),
        )

    def _read(self, order: Order) -> Sequence[Reading]:
        match order.trial:
            case Trial.HARDWARE:
                return self._hardware.findings
            case Trial.DIAGNOSIS:
                return self._hardware.diagnose()
            case Trial.FOLDER:
                read = partial(surroundings.try_folder, order.folder)
                return _collect([Probe("", order.trial.value, read, order.timeout)])
            case Trial.TORCH:
                return self._start_torch(order)
            case Trial.PRODUCT:  # an idle GPU's temperature says little
                return self._on_each_device(order) + self._hardware.heat()
        return self._on_each_device(order)

    def _look_around(self, order: Order) -> Surroundings:
        return Surroundings(
            surroundings.read_variables(),
            surroundings.read_interfaces(),
            self._hardware.ports,
            self._hardware.nvlinks,
            self._hardware.gpus,
            surroundings.read_storage(order.folder),
        )

    def _start_torch(self, order: Order) -> Sequence[Reading]:
        os.environ.update(defaults_for_all(os.environ, workers=1, siblings=1))
        os.environ |= {"OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        if order.share.of_job == 0:  # those that it sees are other jobs'
            os.environ |= {"CUDA_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": ""}
        try:
            devices = importlib.import_module("ckpt.preflight.devices")
        except (ImportError, OSError) as error:
            return [Finding(Verdict.COULD_NOT_CHECK, "", order.trial.value, str(error))]
        readings = _collect([Probe("", order.trial.value, devices.count, order.timeout)])
        self._gpus = sum(int(r.values["gpus"]) for r in readings if isinstance(r, Measurement))
        return readings

    def _on_each_device(self, order: Order) -> list[Reading]:
        from ckpt.preflight.devices import Worker

        workers = (Worker(index, self._gpus, self._address) for index in range(self._gpus or 1))
        check = order.trial.value
        return _collect(
            [Probe(w.name, check, partial(w.run, order), order.timeout) for w in workers]
        )

    def _reserve_port(self) -> int:
        """Bound but not listening, so that a worker can have it, and nobody else is given it."""
        both = socket.has_dualstack_ipv6()
        self._reserved.append(held := socket.socket(socket.AF_INET6 if both else socket.AF_INET))
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("", 0))
        return int(held.getsockname()[1])


def _is_wanted() -> bool:
    """Nothing but the end of the input comes during a trial."""
    return not select.select([sys.stdin], [], [], 0)[0]


def _collect(probes: Sequence[Probe]) -> list[Reading]:
    return collect(probes, None, _is_wanted)


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # by way of ending the probes
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Slurm's notice to save
    scout = None
    for line in sys.stdin.buffer:
        order = msgspec.json.decode(line, type=Order)
        scout = scout or Scout(load_config(), order)
        replies.write(b"\n" + MARK + msgspec.json.encode(scout.obey(order)) + b"\n")
        replies.flush()
    os._exit(0)  # spares the unloading of torch


if __name__ == "__main__":
    try:
        main()
    except ResurgeError as error:
        sys.exit(str(error))
