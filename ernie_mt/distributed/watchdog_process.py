"""The child process that kills its rank when another rank is lost, or when all are in a hung step.

Paddle's static collectives have no timeout, and a blocked rank may hold the GIL. Rank 0's watchdog
exchanges a heartbeat with every other one, whatever the ranks are doing. Timeouts count heartbeat
intervals rather than clock time, so they do not expire while the whole job is suspended.
"""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from ernie_mt.utils.console import write_stderr
from ernie_mt.utils.processes import STOP_SIGNALS, exit_with_parent

# From a rank to its watchdog. A heartbeat is TIMED if the rank has sent nothing since a TIMED.
TIMED, UNTIMED, FINISHED = b"t", b"u", b"f"
HEARTBEAT_SECONDS = 1
_JITTER_SECONDS = 3
EXIT_GRACE_SECONDS = 10  # For the rank to notice a crashed peer, and report the peer's error.


class Channel:
    """A pipe or socket that carries one-byte messages, without blocking."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        os.set_blocking(descriptor, False)
        self.last_message = UNTIMED
        self.silent_seconds = 0
        self.is_closed = False

    def send_message(self, message: bytes) -> None:
        """A failure shows as silence at the other end."""
        with suppress(OSError):
            os.write(self._descriptor, message)

    def receive_messages(self) -> bytes:
        """Return what has arrived. Call it once per heartbeat interval."""
        try:
            messages = os.read(self._descriptor, 1 << 16)
            self.is_closed = not messages
        except BlockingIOError:
            messages = b""
        except OSError:
            messages, self.is_closed = b"", True
        self.last_message = messages[-1:] or self.last_message
        self.silent_seconds = 0 if messages else self.silent_seconds + HEARTBEAT_SECONDS
        return messages


def wait_for_failure(parent: Channel, peers: dict[str, Channel], timeout: int, rank: int) -> str:
    """Return the reason to kill the rank. Exit if it finishes first."""
    stalled_seconds = 0
    while True:
        time.sleep(HEARTBEAT_SECONDS)
        is_active = bool(parent.receive_messages()) or parent.last_message != TIMED
        heartbeat = FINISHED if parent.last_message == FINISHED else UNTIMED if is_active else TIMED
        for peer_rank, peer in peers.items():
            # Silence has its own timeout, and a more specific message.
            is_active |= UNTIMED in peer.receive_messages() or peer.silent_seconds > _JITTER_SECONDS
            peer.send_message(heartbeat)
            if FINISHED in (heartbeat, peer.last_message):
                continue
            if peer.is_closed and peer.silent_seconds >= EXIT_GRACE_SECONDS:
                return f"rank {peer_rank} has exited with an error; see its node's log"
            if peer.silent_seconds >= timeout:
                return f"rank {peer_rank} has sent no heartbeat for {timeout} s"
        if heartbeat == FINISHED:
            sys.exit()
        # A rank's step waits for any rank that is busy otherwise, and only rank 0 hears them all.
        stalled_seconds = 0 if is_active or rank else stalled_seconds + HEARTBEAT_SECONDS
        if stalled_seconds >= timeout:
            return f"no rank has finished a step for {timeout} s"


def run_watchdog(
    rank: int, timeout: int, parent: int, peers: dict[str, int], failure_path: str
) -> None:
    """Watch the descriptors `parent` and `peers`, which are keyed by rank."""
    rank_pid = os.getppid()
    exit_with_parent()
    for number in STOP_SIGNALS:  # They reach the whole process group, and the rank still saves.
        signal.signal(number, signal.SIG_IGN)
    channels = {peer_rank: Channel(descriptor) for peer_rank, descriptor in peers.items()}
    reason = wait_for_failure(Channel(parent), channels, timeout, rank)
    message = f"the watchdog killed rank {rank}: {reason} (ERNIE_MT_HANG_TIMEOUT={timeout})"
    write_stderr(f"error: {message}\n")
    with suppress(OSError):
        Path(failure_path).write_text(message)
    os.kill(rank_pid, signal.SIGKILL)


if __name__ == "__main__":
    run_watchdog(*json.loads(sys.argv[1]))
