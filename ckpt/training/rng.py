"""This rank's random number generators."""

import random
from array import array
from collections.abc import Sequence
from typing import Any

import numpy
import torch

_CURRENT = torch.device("cuda")


def get_rng_state(gpus: Sequence[torch.device] = ()) -> dict[str, Any]:
    """With those of `gpus`, or else of the current device."""
    version, words, gauss = random.getstate()
    state: dict[str, Any] = {
        "python": (version, array("Q", words), gauss),  # arrays are the quickest to pickle
        "numpy": numpy.random.get_state(),
        "torch": _as_bytes(torch.get_rng_state()),
    }
    if torch.cuda.is_initialized():
        devices = gpus or [_CURRENT]
        state["cuda"], *state["more"] = (_as_bytes(torch.cuda.get_rng_state(d)) for d in devices)
    return state


def set_rng_state(state: dict[str, Any], gpus: Sequence[torch.device] = ()) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    numpy.random.set_state(state["numpy"])
    torch.set_rng_state(_as_tensor(state["torch"]))
    if "cuda" in state and torch.cuda.is_available():
        saved = [state["cuda"], *state.get("more", [])]
        for device, text in zip(gpus or [_CURRENT], saved, strict=False):
            torch.cuda.set_rng_state(_as_tensor(text), device)


def _as_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
