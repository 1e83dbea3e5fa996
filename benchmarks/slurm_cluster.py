"""A Slurm cluster on this machine: a controller and two nodes, each in its own namespaces."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

ADDRESSES = {"controller": "10.0.0.254", "node1": "10.0.0.1", "node2": "10.0.0.2"}
NODE_CPUS = 2
# Every process in the namespaces dies with the `unshare` process.
UNSHARE = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
SLURM_CONFIG = """
ClusterName=test
SlurmctldHost=controller
SlurmUser=root
AuthInfo=socket={directory}/munge.socket,cred_expire=10
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool.%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdTimeout=60
ReturnToService=2
NodeName=node[1-2] CPUs={cpus}
PartitionName=no_grace Nodes=ALL GraceTime=0 Default=YES
PartitionName=grace Nodes=ALL GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def enter_namespaces() -> None:
    """Run this script again as process 1 of new namespaces, with no route to any other host."""
    if os.getpid() != 1:
        os.execvp(UNSHARE[0], [*UNSHARE, sys.executable, *sys.argv])


def run_command(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True).strip()


def wait_until(condition: Callable[[], object], description: str, timeout: float = 400) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.5)


def list_descendants(pid: int) -> list[int]:
    children = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):  # The thread has exited.
            children += map(int, path.read_text().split())
    return children + [descendant for child in children for descendant in list_descendants(child)]


def start_daemon(log_path: Path, *command: object) -> subprocess.Popen[bytes]:
    with log_path.open("ab") as log:
        return subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)


def write_hosts_file(directory: Path, name: str) -> Path:
    """As on Debian, a node resolves its own name to a loopback address."""
    addresses = ADDRESSES | {"localhost": "127.0.0.1"}
    if name != "controller":
        addresses[name] = "127.0.1.1"
    path = directory / f"hosts.{name}"
    path.write_text("".join(f"{address} {host}\n" for host, address in addresses.items()))
    return path


class Node:
    """A compute node, with its own host name, address and process IDs."""

    def __init__(self, name: str, directory: Path, log_directory: Path) -> None:
        self._log_path = log_directory / f"{name}.log"
        self.name, self._directory, self._boot_count = name, directory, 0
        self.start_node()

    def start_node(self) -> None:
        self._boot_count += 1
        self._link = f"{self.name}.{self._boot_count}"
        script = f"""
            hostname {self.name}
            mount --bind {write_hosts_file(self._directory, self.name)} /etc/hosts
            until ip link set eth0 up 2>/dev/null; do sleep 0.1; done
            ip link set lo up
            ip address add {ADDRESSES[self.name]}/24 dev eth0
            slurmd -D & wait
        """
        self._process = start_daemon(self._log_path, *UNSHARE, "bash", "-ec", script)
        wait_until(self.list_pids, f"{self.name} to start")
        hardware_address = f"02:00:00:00:01:0{self.name[-1]}"  # The same after a reboot.
        peer = ["peer", "name", "eth0", "address", hardware_address, "netns", self._process.pid]
        run_command("ip", "link", "add", self._link, "type", "veth", *peer)
        run_command("ip", "link", "set", self._link, "master", "bridge0", "up")

    def list_pids(self) -> list[int]:
        return list_descendants(self._process.pid)

    def build_command(self, *command: object) -> list[str]:
        """Return a command line that runs `command` on this node, in the current directory."""
        target = f"--target={self.list_pids()[0]}"
        namespaces = ["--net", "--uts", "--pid", "--mount"]
        return ["nsenter", target, *namespaces, f"--wd={Path.cwd()}", *map(str, command)]

    def kill_node(self) -> None:
        """As in a power failure, its peers get no TCP reset."""
        run_command("ip", "link", "set", self._link, "nomaster")
        self._process.kill()
        self._process.wait()

    def set_frozen(self, is_frozen: bool) -> None:
        """Stop or continue all of its processes, and its network traffic."""
        bridge = ["nomaster"] if is_frozen else ["master", "bridge0"]
        run_command("ip", "link", "set", self._link, *bridge)
        for pid in self.list_pids():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP if is_frozen else signal.SIGCONT)


def start_cluster(directory: Path, log_directory: Path) -> list[Node]:
    """Call it after `enter_namespaces`. The key, config and state go in `directory`."""
    socket.sethostname("controller")
    run_command("mount", "--bind", write_hosts_file(directory, "controller"), "/etc/hosts")
    run_command("ip", "link", "set", "lo", "up")
    # A bridge otherwise takes the hardware address of one of its ports, and changes it with them.
    run_command("ip", "link", "add", "bridge0", "address", "02:00:00:00:00:01", "type", "bridge")
    run_command("ip", "address", "add", f"{ADDRESSES['controller']}/24", "dev", "bridge0")
    run_command("ip", "link", "set", "bridge0", "up")

    paths = {name: directory / f"munge.{name}" for name in ("key", "pid", "seed", "socket")}
    run_command("mungekey", f"--keyfile={paths['key']}")
    options = [f"--{name}-file={paths[name]}" for name in ("key", "pid", "seed")]
    options += [f"--socket={paths['socket']}", "--foreground", "--force"]
    start_daemon(log_directory / "munge.log", "munged", *options)
    wait_until(paths["socket"].exists, "munged to start")

    config = directory / "slurm.conf"
    config.write_text(SLURM_CONFIG.format(directory=directory, cpus=NODE_CPUS))
    os.environ["SLURM_CONF"] = str(config)
    start_daemon(log_directory / "controller.log", "slurmctld", "-D")
    return [Node(name, directory, log_directory) for name in ("node1", "node2")]
