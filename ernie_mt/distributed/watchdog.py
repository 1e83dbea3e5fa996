"""A rank's side of its watchdog, which is the process in `watchdog_process`."""

import json
import os
import socket
import subprocess
import sys
from typing import Self

from pydantic import BaseModel, Field

from ernie_mt.distributed import watchdog_process
from ernie_mt.distributed.watchdog_process import FINISHED, TIMED, UNTIMED
from ernie_mt.utils.errors import JobError, Stopped, parse_config
from ernie_mt.utils.processes import get_failure_path


class _WatchdogConfig(BaseModel):
    timeout: int = Field(600, alias="ERNIE_MT_HANG_TIMEOUT", ge=10)


def read_hang_timeout() -> int:
    """Return the seconds in ERNIE_MT_HANG_TIMEOUT, or the default."""
    return parse_config(_WatchdogConfig, dict(os.environ), "the environment").timeout


class Watchdog:
    """Starts this rank's watchdog process. As a context manager, it ends that process on exit.

    Args:
        timeout: Seconds without a peer's heartbeat, or in a timed step, before the rank is killed.
        peers: Connected sockets by rank, which it closes: rank 0's to all others, theirs to rank 0.
    """

    def __init__(self, rank: int, timeout: int, peers: dict[int, socket.socket]) -> None:
        self.timeout = timeout
        reader, self._writer = os.pipe()
        descriptors = {peer_rank: peer.detach() for peer_rank, peer in peers.items()}
        # It sorts after the ranks' own errors, which are more specific.
        failure_path = get_failure_path(f"watchdog{rank}.{JobError.__name__}")
        arguments = json.dumps([rank, timeout, reader, descriptors, str(failure_path)])
        inherited = [reader, *descriptors.values()]
        self._process = subprocess.Popen(
            [sys.executable, "-m", watchdog_process.__name__, arguments], pass_fds=inherited
        )
        for descriptor in inherited:
            os.close(descriptor)

    def restart_step_timer(self) -> None:
        """Start timing a step. The timer expires only if it is running on all ranks."""
        os.write(self._writer, TIMED)

    def pause_step_timer(self) -> None:
        """Allow this rank any time until the next `restart_step_timer`."""
        os.write(self._writer, UNTIMED)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type in (None, Stopped):  # The other ranks may take longer to finish.
            os.write(self._writer, FINISHED)
        else:
            self._process.kill()
        self._process.wait()
        os.close(self._writer)
