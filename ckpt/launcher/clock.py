"""The former home of the clock, until its importers have followed it."""

from ckpt.launcher.protocol import SuspendAwareClock as SuspendAwareClock
