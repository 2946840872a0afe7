"""A Ray cluster on this machine that reaches nothing beyond it, and whose nodes share no cache."""

import fcntl
import os
import secrets
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

_INSIDE, _MARK = "AUTOSCHED_OWN_NETWORK", "AUTOSCHED_NODE"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the driver takes loopback, without looking for the machine's address
    "RAY_gcs_rpc_server_reconnect_timeout_s": "5",
}


def enter_own_network():
    """Start this program again in a network namespace that has only loopback, where the system allows that."""
    if _INSIDE in os.environ:
        with socket.socket() as control:
            fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", _IFF_UP))
        return
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
    with suppress(FileNotFoundError):
        if subprocess.run([*unshare, "true"], capture_output=True).returncode == 0:
            os.execvpe(unshare[0], [*unshare, sys.executable, *sys.orig_argv[1:]], os.environ | {_INSIDE: "1"})


def marked_processes(variable, value):
    """Those that have inherited this environment variable."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"{variable}={value}".encode() in (process / "environ").read_bytes().split(b"\0"):
                found.append(int(process.name))
    return found


class Node:
    def __init__(self, folder, *arguments, **variables):
        self.folder, self.cache = folder, folder / "cache"
        folder.mkdir()
        # Without this file Ray asks the clouds' metadata services where it is, even with usage statistics off.
        (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        own = {"HOME": str(folder), "TORCH_AUTOSCHED_CACHE": str(self.cache), _MARK: str(folder), "SPT_NOENV": "1"}
        own["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # a node is given its address
        command = [sys.executable, "-m", "ray.scripts.scripts", "start"]
        command += ["--disable-usage-stats", f"--object-store-memory={80 << 20}", *arguments]
        with (folder / "log").open("w") as log:
            status = subprocess.run(command, env=os.environ | own | variables, stdout=log, stderr=log).returncode
        if status:
            raise RuntimeError((folder / "log").read_text())

    def processes(self, named=""):
        found = []
        for pid in marked_processes(_MARK, self.folder):
            with suppress(OSError):
                found += [pid] * (named.encode() in Path(f"/proc/{pid}/cmdline").read_bytes())
        return found

    def kill(self, named=""):
        for pid in (victims := self.processes(named)):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return len(victims)


class LocalCluster:
    def __init__(self, folder):
        self.folder, self.nodes = folder, []
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.address = f"127.0.0.2:{self._port}"  # Ray would swap 127.0.0.1 for the machine's address

    def add_node(self, cpus=1, gpus=0, **variables):
        head = ["--head", f"--port={self._port}", "--include-dashboard=false", f"--temp-dir={self.folder / 'ray'}"]
        arguments = [f"--address={self.address}"] if self.nodes else head
        resources = f"--num-cpus={cpus}", f"--num-gpus={gpus}", f"--node-ip-address=127.0.0.{2 + len(self.nodes)}"
        self.nodes.append(Node(self.folder / f"node-{len(self.nodes)}", *arguments, *resources, **variables))
        return self.nodes[-1]


@contextmanager
def local_cluster():
    os.environ.update(_QUIET, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:  # sockets need short paths
        cluster = LocalCluster(Path(folder))
        try:
            yield cluster
        finally:
            while sum(node.kill() for node in cluster.nodes):
                time.sleep(0.1)
