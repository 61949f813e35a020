"""Which releases of torch are accepted."""

import runpy

import pytest
import torch

from ckpt.training import torch_internals
from resurge import ResurgeError


def import_as(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    return runpy.run_path(torch_internals.__file__)["RELEASE"]


@pytest.mark.parametrize(
    ("version", "release"),
    [
        ("2.6.0a0+ecf3bae40a.nv25.1", (2, 6)),
        ("2.13.0a0+nv26.06", (2, 13)),
        ("2.10.0.dev20251101+rocm7.0", (2, 10)),
        ("3.0.0", (3, 0)),
    ],
)
def test_pre_releases_and_later_releases_are_accepted(monkeypatch, version, release):
    assert import_as(version, monkeypatch) == release


def test_an_old_torch_is_refused(monkeypatch):
    with pytest.raises(
        ResurgeError, match=r"^torch 2\.5\.1 is too old; Resurge needs 2\.6 or newer$"
    ):
        import_as("2.5.1", monkeypatch)


def test_a_torch_without_a_private_name_that_we_use_is_refused(monkeypatch):
    monkeypatch.delattr(torch, "_foreach_copy_")
    with pytest.raises(ResurgeError, match=r"^torch 3\.1 has no torch\._foreach_copy_, .*upgrade"):
        import_as("3.1", monkeypatch)
