"""The main module of the processes that `--nproc` starts: Paddle's launcher, and its ranks.

Paddle's store listens on every interface without authentication. Where the system allows, the
launcher therefore runs in a network namespace that has only a loopback interface.
"""

import ctypes
import fcntl
import json
import os
import runpy
import signal
import socket
import struct
import sys
from contextlib import redirect_stderr
from importlib import import_module
from pathlib import Path

from ernie_mt.utils.errors import Stopped
from ernie_mt.utils.processes import (
    STOP_SIGNALS,
    RankInfo,
    exit_with_parent,
    remove_environment_dumps,
)

# In the launcher's log directory: the function to call, the main rank's stderr, the result of this
# node's first rank, and an empty file for each rank, named after its process ID.
CALL_FILE, STDERR_FILE, RESULT_FILE, PID_SUFFIX = "call.json", "stderr.log", "result.json", ".pid"
_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def _enter_network_namespace() -> None:
    uid, gid = os.geteuid(), os.getegid()
    # Root needs no user namespace, and would lose access to other users' files in one.
    is_root = uid == 0
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET | (0 if is_root else _CLONE_NEWUSER)):
        sys.exit("cannot create a network namespace")
    if not is_root:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _run_rank() -> None:
    remove_environment_dumps()
    log_directory = Path(os.environ["PADDLE_LOG_DIR"])
    (log_directory / f"{os.getpid()}{PID_SUFFIX}").touch()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # They are blocked in the launcher.
    if os.environ.get("PADDLE_DISTRI_BACKEND") == "gloo":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The launcher's list has only placeholders.
        os.environ.pop("FLAGS_selected_gpus", None)
    is_main_process = RankInfo.from_environment().is_main_process
    name, arguments = json.loads((log_directory / CALL_FILE).read_text())
    function = getattr(import_module("ernie_mt"), name)
    stderr_path = log_directory / STDERR_FILE if is_main_process else Path(os.devnull)
    with stderr_path.open("a", encoding="utf-8") as file, redirect_stderr(file):
        try:
            outcome = {"result": function(**arguments)}
        except Stopped as stop:
            outcome = {"stop_message": str(stop), "signal": stop.signal}
    if os.environ["PADDLE_LOCAL_RANK"] == "0":
        (log_directory / RESULT_FILE).write_text(json.dumps(outcome))


if __name__ == "__main__":
    role = sys.argv.pop(1)
    if role in ("probe", "isolated"):
        _enter_network_namespace()
    exit_with_parent()
    if role == "rank":
        _run_rank()
    elif role != "probe":
        runpy.run_module("paddle.distributed.launch", run_name="__main__")
