"""The variables of `train_nodes.sh`, and the addresses that Paddle's launcher gets."""

import socket

import pytest

from ernie_mt.distributed.nodes import NodeConfig, find_interface
from ernie_mt.utils.errors import ConfigError

VARIABLES = {"ERNIE_MT_MULTI_NODE": "1", "MASTER": "localhost:1", "NNODES": "2", "NODE_RANK": "0"}


@pytest.fixture
def read_node(monkeypatch):
    def read(**overrides):
        for name, value in (VARIABLES | {"HOST": ""} | overrides).items():
            monkeypatch.setenv(name, value)
        return NodeConfig.from_environment()

    return read


@pytest.mark.parametrize("overrides", [{"ERNIE_MT_MULTI_NODE": ""}, {"NNODES": "1"}])
def test_variables_without_the_script_or_with_one_node_are_ignored(overrides, read_node):
    assert read_node(**overrides) is None


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, ("127.0.0.1:1", "127.0.0.1")),
        ({"HOST": "127.0.0.2"}, ("127.0.0.2:1", "127.0.0.2")),
        ({"NODE_RANK": "1", "MASTER": "127.0.0.2:1"}, ("127.0.0.2:1", "127.0.0.1")),
    ],
)
def test_resolve_addresses_returns_ip_addresses(overrides, expected, read_node):
    assert read_node(**overrides).resolve_addresses() == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"MASTER": "localhost"}, "MASTER is 'localhost'"),
        ({"NODE_RANK": "2"}, "NODE_RANK=2 must be below NNODES=2"),
        ({"MASTER": "192.0.2.1:1"}, "MASTER must be an address of this node"),
    ],
)
def test_invalid_variable_raises(overrides, message, read_node):
    with pytest.raises(ConfigError, match=message):
        read_node(**overrides).resolve_addresses()


def test_master_name_that_resolves_to_loopback_raises(read_node, monkeypatch):
    monkeypatch.setattr(socket, "gethostbyname", lambda _: "127.0.1.1")
    with pytest.raises(ConfigError, match=r"node1:1 resolves to 127\.0\.1\.1"):
        read_node(MASTER="node1:1").resolve_addresses()


def test_find_interface_returns_the_one_with_the_address():
    assert [find_interface(address) for address in ("127.0.0.1", "192.0.2.1")] == ["lo", None]
