"""Why an attempt ended: one vocabulary for the launcher, the ledger and the reports."""

from enum import Enum


class Cause(str, Enum):
    """The class of a failure or an interruption. The values are stored."""

    USER_ERROR = "user_error"
    GPU_OOM = "gpu_oom"
    HOST_OOM = "host_oom"
    GPU_FAULT = "gpu_fault"
    NETWORK = "network"
    COLLECTIVE_TIMEOUT = "collective_timeout"
    HANG = "hang"
    STRAGGLER = "straggler"
    RESIZED = "resized"
    PEER_DIED = "peer_died"
    RENDEZVOUS = "rendezvous"
    STORAGE = "storage"
    NUMERICS = "numerics"
    LOSS_SPIKE = "loss_spike"
    SILENT_CORRUPTION = "silent_corruption"  # a rank computed something else in a replay
    PREEMPTED = "preempted"
    EVACUATED = "evacuated"  # by `resurge evacuate`
    TIME_LIMIT = "time_limit"
    NODE_FAILURE = "node_failure"
    CANCELLED = "cancelled"
    SIGNAL = "signal"
    UNKNOWN = "unknown"

    @property
    def worth_retrying(self) -> bool:
        """Whether the same job could fare better a second time."""
        return self not in (Cause.USER_ERROR, Cause.GPU_OOM, Cause.HOST_OOM, Cause.CANCELLED)
