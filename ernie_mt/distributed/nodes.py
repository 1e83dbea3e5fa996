"""This node's position in a job on several nodes, and the address at which the others reach it."""

import fcntl
import os
import socket
import struct
from contextlib import suppress
from ipaddress import ip_address
from typing import Self

from pydantic import BaseModel, Field

from ernie_mt.utils.errors import ConfigError, parse_config

# Set by the launch scripts. The names below are too common to be read without it.
MULTI_NODE_VARIABLE = "ERNIE_MT_MULTI_NODE"
_SIOCGIFADDR = 0x8915


class NodeConfig(BaseModel):
    """The variables of `train_nodes.sh`."""

    master: str = Field(alias="MASTER", pattern=r"^[^:]+:\d{1,5}$")
    node_count: int = Field(alias="NNODES", ge=1)
    node_rank: int = Field(alias="NODE_RANK", ge=0)
    host: str | None = Field(None, alias="HOST")

    @classmethod
    def from_environment(cls) -> Self | None:
        """Return None unless a launch script has started this process as one of several nodes."""
        if not os.environ.get(MULTI_NODE_VARIABLE):
            return None
        node = parse_config(cls, dict(os.environ), "the environment")
        if node.node_rank >= node.node_count:
            raise ConfigError(f"NODE_RANK={node.node_rank} must be below NNODES={node.node_count}")
        return node if node.node_count > 1 else None

    def resolve_addresses(self) -> tuple[str, str]:
        """Return the master's `address:port`, and this node's address.

        Paddle's launcher starts the master's server only if its two addresses are equal strings.
        """
        master_name, port = self.master.split(":")
        master = _resolve_address("MASTER", master_name)
        if self.host:
            host = _resolve_address("HOST", self.host)
        elif self.node_rank:
            host = _find_source_address(master)
        else:
            host = master
            if ip_address(host).is_loopback and master_name not in (host, "localhost"):
                raise ConfigError(
                    f"MASTER={self.master} resolves to {host} on this node, which other nodes "
                    "cannot reach; give the first node's IP address"
                )
        try:
            socket.create_server((host, 0)).close()
        except OSError:
            name = "HOST" if self.host else "with NODE_RANK=0, MASTER"
            raise ConfigError(f"{name} must be an address of this node; {host} is not") from None
        return f"{master if self.node_rank else host}:{port}", host


def find_interface(address: str) -> str | None:
    """Return the name of the network interface whose primary address is `address`."""
    with socket.socket() as handle:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # The interface has no IPv4 address.
                reply = fcntl.ioctl(handle, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return None


def _resolve_address(variable: str, name: str) -> str:
    try:
        return socket.gethostbyname(name)
    except OSError as error:
        raise ConfigError(f"{variable}: cannot resolve {name!r} ({error.strerror})") from None


def _find_source_address(destination: str) -> str:
    """Connecting a UDP socket selects a route, and sends nothing."""
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        handle.connect((destination, 1))
        return handle.getsockname()[0]
