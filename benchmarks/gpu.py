"""Measures saves, loads and restarts on one GPU, beside DCP and torchrun.

These are trials of checkpoints.py and launcher.py, with the state on the GPU.
"""

import argparse
import os
from pathlib import Path

import checkpoints
import launcher
import torch

TRIALS = ("stalls", "durability", "loads", "idle steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda", help="`cpu` tests the benchmark itself")
    parser.add_argument("--place", type=Path, default=Path(), help="a directory on the tested disk")
    options = parser.parse_args()
    os.environ["BENCHMARK_DEVICE"] = launcher.ENVIRONMENT["BENCHMARK_DEVICE"] = options.device
    name = "the CPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    print(f"1 GiB of state on {name}, with torch {torch.__version__}; medians:", flush=True)
    medians = {trial: checkpoints.measure(trial, 1, options.place) for trial in TRIALS}
    print(*checkpoints.report_basics(medians), sep="\n")
    print("from a killed worker to the next step, with two workers on that device:", flush=True)
    del launcher.LAUNCHERS["ft_launcher"]
    launcher.compare_restarts(5, 3)


if __name__ == "__main__":
    main()
