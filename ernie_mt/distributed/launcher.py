"""Runs a function of the package on the ranks of this machine, through Paddle's launcher."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ernie_mt.backend  # noqa: F401

# isort: split
import paddle

from ernie_mt.backend import gpu
from ernie_mt.distributed import entry_point
from ernie_mt.distributed.nodes import MULTI_NODE_VARIABLE, NodeConfig, find_interface
from ernie_mt.distributed.process_group import CONNECT_TIMEOUT_SECONDS
from ernie_mt.distributed.rank import read_rank_failure
from ernie_mt.utils.console import write_stderr
from ernie_mt.utils.errors import ConfigError, JobError, Stopped
from ernie_mt.utils.processes import STOP_SIGNALS, capture_stop_signals

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.1
_ENTRY_COMMAND = [sys.executable, "-m", entry_point.__name__]


def launch_local_ranks(
    function_name: str, arguments: dict[str, Any], nproc: int, node: NodeConfig | None = None
) -> dict[str, Any]:
    """Call `ernie_mt.<function_name>(**arguments)` on `nproc` ranks, and return the first's result.

    Both `arguments` and the result must be JSON values. Rank 0's stderr is forwarded. With `node`,
    the ranks join those of the other nodes.

    Raises:
        InputError: A rank raised it, as the same subclass, or raised an OSError.
        JobError: A rank crashed or was killed, or the other nodes did not join.
        Stopped: A signal ended the job.
    """
    environment = os.environ | _build_device_environment(arguments.get("use_cuda"), nproc)
    environment.pop(MULTI_NODE_VARIABLE, None)
    # Only this user can read the directory, which will hold a copy of the environment.
    with TemporaryDirectory(prefix="ernie-mt-") as temporary, capture_stop_signals() as signals:
        log_directory = Path(temporary)
        launcher_log = log_directory / "launcher.log"
        (log_directory / entry_point.CALL_FILE).write_text(json.dumps([function_name, arguments]))
        if node:
            command, environment = _configure_node(node, log_directory, nproc, environment)
        else:
            command = build_launcher_command(log_directory, nproc)
            environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        launcher = _start_launcher([*command, *_ENTRY_COMMAND, "rank"], environment, launcher_log)
        _wait_for_launcher(launcher, log_directory, signals)

        if (result_path := log_directory / entry_point.RESULT_FILE).exists():
            outcome = json.loads(result_path.read_text())
            if "signal" in outcome:
                raise Stopped(outcome["stop_message"], signals[0] if signals else outcome["signal"])
            return outcome["result"]
        failure = read_rank_failure(log_directory)
        if signals:
            reason = f"; {failure}" if failure else ""
            raise Stopped(f"Stopped before a checkpoint could be saved{reason}", signals[0])
        tail = "\n".join(launcher_log.read_text(errors="replace").splitlines()[-20:])
        raise failure or JobError(f"a rank died; the launcher's log ends with:\n{tail}")


def build_launcher_command(log_directory: Path, nproc: int) -> list[str]:
    """Return the command that starts `nproc` ranks on loopback. Append the ranks' command to it."""
    can_isolate = subprocess.run([*_ENTRY_COMMAND, "probe"], capture_output=True).returncode == 0
    if not can_isolate:
        logger.warning(
            "This system allows no network namespace, so Paddle's store listens on every interface"
        )
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        port = probe.getsockname()[1]
    role = "isolated" if can_isolate else "open"
    return _format_command(role, log_directory, nproc, start_port=port, host=LOOPBACK, ips=LOOPBACK)


def _format_command(role: str, log_directory: Path, nproc: int, **options: object) -> list[str]:
    options |= {"nproc_per_node": nproc, "log_dir": log_directory, "enable_gpu_log": False}
    return [*_ENTRY_COMMAND, role, *(f"--{name}={value}" for name, value in options.items())]


def _configure_node(
    node: NodeConfig, log_directory: Path, nproc: int, environment: dict[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Return the launcher's command and environment."""
    master, host = node.resolve_addresses()
    options = {"master": master, "host": host, "nnodes": node.node_count, "rank": node.node_rank}
    # Gloo would use the host name's address, which may be a loopback address.
    defaults = {"GLOO_SOCKET_IFNAME": name} if (name := find_interface(host)) else {}
    # The launchers meet over HTTP.
    exclusions = [master.partition(":")[0], *filter(None, [environment.get("no_proxy")])]
    environment = defaults | environment | {"no_proxy": ",".join(exclusions)}
    return _format_command("open", log_directory, nproc, **options), environment


def _build_device_environment(use_cuda: bool | None, nproc: int) -> dict[str, str]:
    """The launcher assigns each rank a visible GPU, and crashes if there are too few."""
    if not gpu.resolve_use_gpu(use_cuda):
        placeholders = ",".join(map(str, range(nproc)))
        return {"PADDLE_DISTRI_BACKEND": "gloo", "CUDA_VISIBLE_DEVICES": placeholders}
    if nproc > (gpu_count := paddle.device.cuda.device_count()):
        raise ConfigError(
            f"nproc={nproc} exceeds the number of visible GPUs ({gpu_count}); lower it, check "
            "CUDA_VISIBLE_DEVICES, or pass --use_cuda false"
        )
    return {}


def _start_launcher(
    command: list[str], environment: dict[str, str], log_path: Path
) -> subprocess.Popen[bytes]:
    """Start it with the stop signals blocked, which Slurm sends to every process.

    It would otherwise kill the ranks 30 s after a first signal, and 10 s after a second.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with log_path.open("wb") as log:
            return subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _wait_for_launcher(
    launcher: subprocess.Popen[bytes], log_directory: Path, signals: list[int]
) -> None:
    """Until `launcher` exits, copy rank 0's stderr, and after a signal send each rank a SIGTERM."""
    stderr_path = log_directory / entry_point.STDERR_FILE
    stderr_path.touch()
    deadline = time.monotonic() + CONNECT_TIMEOUT_SECONDS
    signalled_pids: set[int] = set()
    with stderr_path.open(encoding="utf-8", errors="replace") as file:
        while True:
            has_exited = launcher.poll() is not None
            write_stderr(file.read())
            if has_exited:
                return
            pids = {int(path.stem) for path in log_directory.glob(f"*{entry_point.PID_SUFFIX}")}
            if not pids and (signals or time.monotonic() > deadline):  # It would wait for ever.
                launcher.kill()
                launcher.wait()
                if not signals:
                    raise JobError(
                        f"the other nodes did not join within {CONNECT_TIMEOUT_SECONDS} s; check "
                        "MASTER, NNODES and NODE_RANK on each"
                    )
            for pid in pids - signalled_pids if signals else ():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)
                signalled_pids.add(pid)
            time.sleep(_POLL_SECONDS)
