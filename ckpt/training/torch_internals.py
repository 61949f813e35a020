"""The private parts of torch that Resurge depends on, and the oldest release that it runs on.

Importing this module checks both, so that an unsuitable torch is refused at the start of a job and
not by a traceback at its first save. No release is too new. FSDP's are in `state/modules.py`.
"""

import pkgutil
import re
from datetime import timedelta
from typing import Any

import torch

from slurm_hooks.core.errors import ResurgeError

OLDEST = 2, 6
# A pre-release, such as NGC's 2.6.0a0+ecf3bae40a.nv25.1, counts as its release.
RELEASE = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
NO_STORE_TIMEOUT = timedelta(days=20)  # TCPStore has no "never", and this fits poll()'s argument


def missing_api(name: str) -> ResurgeError:
    """Return the error for a private name that this release of torch does not have."""
    return ResurgeError(
        f"torch {torch.__version__} has no {name}, which Resurge needs; "
        "upgrade Resurge, or use an earlier release of torch"
    )


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise missing_api(name.replace(":", ".")) from None


if RELEASE < OLDEST:
    raise ResurgeError(
        f"torch {torch.__version__} is too old; Resurge needs {OLDEST[0]}.{OLDEST[1]} or newer"
    )

StorageInfo = _find("torch.distributed.checkpoint.filesystem:_StorageInfo")
StridedShard = _find("torch.distributed.tensor.placement_types:_StridedShard")
chunks_of = _find("torch.distributed.tensor:DTensor.__create_chunk_list__")
current_backward_pass = _find("torch._C:_current_graph_task_id")
default_store = _find("torch.distributed.distributed_c10d:_get_default_store")
foreach_copy = _find("torch:_foreach_copy_")
foreach_norm = _find("torch:_foreach_norm")
make_wrapper = _find("torch:Tensor._make_wrapper_subclass")
queue_callback = _find("torch.autograd:Variable._execution_engine.queue_callback")
rebuild_tensor = _find("torch._utils:_rebuild_tensor_v3")
# Most in-place operations raise a tensor's version. Fused kernels and writes to `.data` do not.
version_of = _find("torch:Tensor._version").__get__
_find("torch.distributed:_broadcast_coalesced")  # `heartbeat.py` wraps it
