"""This rank's random number generators."""

import random
from array import array
from typing import Any

import numpy
import torch


def get_rng_state() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    state = {
        "python": (version, array("Q", words), gauss),  # arrays are the quickest to pickle
        "numpy": numpy.random.get_state(),
        "torch": _as_bytes(torch.get_rng_state()),
    }
    # This rank's device only: asking for the others would open a CUDA context on each.
    if torch.cuda.is_initialized():
        state["cuda"] = _as_bytes(torch.cuda.get_rng_state())
    return state


def set_rng_state(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    numpy.random.set_state(state["numpy"])
    torch.set_rng_state(_as_tensor(state["torch"]))
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(_as_tensor(state["cuda"]))


def _as_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
