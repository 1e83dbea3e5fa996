"""Imports Paddle with its logging reduced, a deterministic executor, and tuning for this CPU.

Import this package before Paddle: the environment variables have no effect afterwards.
"""

import logging
import os
import warnings

from ernie_mt.backend.cpu import select_mkl_kernels
from ernie_mt.utils.processes import retain_freed_memory

select_mkl_kernels()
retain_freed_memory()
# Idle OpenMP threads otherwise spin for 200 ms, on the cores that the data loader needs.
os.environ.setdefault("KMP_BLOCKTIME", "1")
os.environ.setdefault("GLOG_minloglevel", "2")
for _message in (
    "No ccache found",
    "Tensor do not have 'place'",
    ".* has no use",
    "Current global rank",
):
    warnings.filterwarnings("ignore", _message)
# Raised by a dependency of VisualDL if the installer did not byte-compile it.
warnings.filterwarnings("ignore", category=SyntaxWarning, module=".*baidubce")

_root_logger = logging.getLogger()
_level, _handlers = _root_logger.level, list(_root_logger.handlers)

import paddle  # noqa: E402

# The import configures the root logger, which would then print every library's INFO messages.
_root_logger.setLevel(_level)
_root_logger.handlers = _handlers
# Otherwise the executor runs branches on several threads, and results vary between runs.
paddle.set_flags({"FLAGS_enable_pir_in_executor_trace_run": True})
# Freeing unused tensors in batches is faster, but Paddle then leaks memory.
paddle.set_flags({"FLAGS_eager_delete_tensor_gb": 0.0})
