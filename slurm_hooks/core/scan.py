"""The former home of `spans`."""

from slurm_hooks.core.files import spans

__all__ = ["spans"]
