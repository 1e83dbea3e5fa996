"""Collectives on Python objects. A single rank never initializes fleet, so it opens no port."""

import faulthandler
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import ernie_mt.backend  # noqa: F401

# isort: split
import paddle
import paddle.distributed as dist

from ernie_mt.backend import gpu, ops
from ernie_mt.distributed.watchdog import Watchdog, read_hang_timeout
from ernie_mt.utils.errors import InputError, JobError, summarize_error
from ernie_mt.utils.processes import RankInfo

CONNECT_TIMEOUT_SECONDS = 900  # That of Paddle's store.
_RANK_BYTES = 4


class RankLostError(JobError):
    """A collective failed, usually because another rank has exited."""


@contextmanager
def translate_rank_errors() -> Iterator[None]:
    """Raise a RankLostError in place of a collective's low-level error."""
    try:
        yield
    except (RuntimeError, OSError) as error:
        reason = summarize_error(error)
        raise RankLostError(f"lost contact with another rank ({reason}); see its log") from error


class ProcessGroup:
    """The ranks of a job. Create it outside `use_static_mode`.

    Every method is a collective: all ranks must make the same calls in the same order.

    Attributes:
        watchdog: This rank's, in a group of several ranks from `open_process_group`.
    """

    def __init__(self, rank_info: RankInfo | None = None, on_gpu: bool = False) -> None:
        self.rank_info = rank_info or RankInfo()
        self.watchdog: Watchdog | None = None
        self._barrier_sockets: list[socket.socket] = []
        if self.rank_info.world_size > 1:
            self._device = gpu.get_place() if on_gpu else paddle.CPUPlace()
            if not on_gpu:  # The launcher assumes NCCL if it detects a GPU.
                os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
            with translate_rank_errors(), ops.use_dynamic_mode(self._device):
                _initialize_fleet()

    def all_gather[Item](self, item: Item) -> list[Item]:
        """Return every rank's `item`, in rank order."""
        if self.rank_info.world_size == 1:
            return [item]
        items: list[Item] = []
        with translate_rank_errors(), ops.use_dynamic_mode(self._device):
            self._wait_for_ranks()
            dist.all_gather_object(items, item)
        return items

    def run_on_all_ranks[Item](self, function: Callable[[], Item]) -> list[Item]:
        """Call `function` on every rank, and return all results in rank order.

        The InputError or OSError of the lowest rank that has one is raised on every rank.
        """
        return [_unwrap_outcome(outcome) for outcome in self.all_gather(_capture_outcome(function))]

    def run_on_main_rank[Item](self, function: Callable[[], Item]) -> Item:
        """Call `function` on rank 0 and broadcast its return value.

        An InputError or OSError from `function` is raised on every rank.
        """
        outcome = [_capture_outcome(function) if self.rank_info.is_main_process else None]
        if self.rank_info.world_size > 1:
            with translate_rank_errors(), ops.use_dynamic_mode(self._device):
                self._wait_for_ranks()
                dist.broadcast_object_list(outcome, src=0)
        return _unwrap_outcome(outcome[0])

    def _wait_for_ranks(self) -> None:
        """A barrier with no timeout. Gloo's is 30 s, which start-up or a checkpoint can exceed."""
        is_main_process, connections = self.rank_info.is_main_process, self._barrier_sockets
        if is_main_process and not all(connection.recv(1) for connection in connections):
            raise ConnectionError("it has exited")
        for connection in connections:
            connection.sendall(b"\0")
            if not (is_main_process or connection.recv(1)):
                raise ConnectionError("rank 0 has exited")


@contextmanager
def open_process_group(rank_info: RankInfo, on_gpu: bool) -> Iterator[ProcessGroup]:
    """Connect the ranks, and yield their group, which has a watchdog if there are several."""
    if rank_info.world_size == 1:
        yield ProcessGroup(rank_info, on_gpu)
        return
    timeout = read_hang_timeout()
    # The first collectives have no watchdog yet. This timer needs no GIL either.
    faulthandler.dump_traceback_later(CONNECT_TIMEOUT_SECONDS, exit=True, file=2)
    try:
        process_group = ProcessGroup(rank_info, on_gpu)
        peers = _connect_to_main_rank(process_group)
        if not on_gpu:
            process_group._barrier_sockets = [*_connect_to_main_rank(process_group).values()]
    finally:
        faulthandler.cancel_dump_traceback_later()
    with Watchdog(rank_info.rank, timeout, peers) as process_group.watchdog:
        yield process_group


def _connect_to_main_rank(process_group: ProcessGroup) -> dict[int, socket.socket]:
    """Return sockets by rank: on rank 0 to all others, and on those to rank 0."""
    rank, world_size = process_group.rank_info.rank, process_group.rank_info.world_size
    host, _ = os.environ["PADDLE_CURRENT_ENDPOINT"].split(":")
    with translate_rank_errors(), socket.create_server((host, 0), backlog=world_size) as server:
        address = process_group.run_on_main_rank(server.getsockname)
        if rank:
            connection = socket.create_connection(address)
            connection.sendall(rank.to_bytes(_RANK_BYTES))
            return {0: connection}
        connections = (server.accept()[0] for _ in range(1, world_size))
        return {
            int.from_bytes(connection.recv(_RANK_BYTES, socket.MSG_WAITALL)): connection
            for connection in connections
        }


def _capture_outcome(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except (InputError, OSError) as error:
        return error


def _unwrap_outcome(outcome: Any) -> Any:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


@cache
def _initialize_fleet() -> None:
    from paddle.distributed import fleet  # Imported here, as it is slow to import.

    fleet.init(is_collective=True, log_level="WARNING")
