"""Hosts made of network namespaces, with real servers on them.

Every host has two networks, and only one leads anywhere. Its name resolves to loopback, as on Debian.
Nothing here touches the machine's own network: the switch is a namespace too.
"""

import ast
import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from support import is_running, require, wait_until
from support.notebook import Notebook

ADDRESSES = {"login": "10.77.0.1", "gpu1": "10.77.0.11", "gpu2": "10.77.0.12"}
WORKERS = ("gpu1", "gpu2")
DECOY = "172.17.0.1"
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"

ENGINES = """import nbdist
from nbdist._protocol.clients import GetEngines
engines = nbdist.current()._connection.ask(GetEngines())
"""
ALL_REDUCE = """%%distributed
total = torch.tensor([rank + 1])
dist.all_reduce(total)
assert total.item() == world_size * (world_size + 1) // 2
"""

_RECORD = """
import select, socket, sys
wire, packets = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)), []
print(flush=True)
while wire in select.select([wire, sys.stdin], [], [])[0]:
    packets.append(wire.recv(1 << 17))
sys.stdout.buffer.write(b"".join(packets))
"""


def pulled(notebook, expression, ranks=None):
    """The expression's value on each rank."""
    code = f"import nbdist\nnbdist.current().run({f'value = {expression}'!r}, {ranks!r})\n"
    cell = notebook.run(f"{code}print(repr(nbdist.current().pull('value', {ranks!r})))")
    return ast.literal_eval(cell.text.splitlines()[-1])


def require_tools(*tools):
    for tool in tools:
        require(shutil.which(tool, path=PATH), f"{tool} is not installed")


class Machine:
    """A process holds the namespaces, so that they go when the tests do, however they end."""

    def __init__(self, name):
        self.name = name
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", f"hostname {name} && echo up && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        require(self._holder.stdout.readline(), "this machine does not allow network namespaces")
        self.pid = self._holder.pid
        self._network = os.readlink(f"/proc/{self.pid}/ns/net")
        self._servers = []

    def inside(self, *command):
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", "--", *map(str, command)]

    def run(self, script, **env):
        done = subprocess.run(
            self.inside("sh", "-ec", script), capture_output=True, text=True, env={**os.environ, "PATH": PATH, **env}
        )
        assert done.returncode == 0, f"{script}\n{done.stderr}"
        return done.stdout

    def serve(self, *command, log, **env):
        # A server must not outlive a test run that is killed.
        guarded = self.inside("setpriv", "--pdeathsig", "TERM", *command)
        with open(log, "w") as file:
            server = subprocess.Popen(guarded, stdout=file, stderr=file, env={**os.environ, "PATH": PATH, **env})
        self._servers.append(server)

    def processes(self):
        """Everything on this host, which only these tests can have put there."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if process.pid != self.pid and os.readlink(f"/proc/{process.pid}/ns/net") == self._network:
                    found.append(process)
        return list(filter(is_running, found))

    def guests(self):
        """All but the servers."""
        return [process for process in self.processes() if process.pid not in {server.pid for server in self._servers}]

    def listening(self):
        return {line.split()[3] for line in self.run("ss -Hltn").splitlines()}

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for server in self._servers:
            server.wait()
        self._holder.communicate()


class Lab:
    def __init__(self, stack):
        require(sys.platform == "linux" and os.geteuid() == 0, "network namespaces need Linux and root")
        require_tools("unshare", "nsenter", "setpriv", "ip", "ss", "nft")
        # Not pytest's folder: munge wants one that all can enter, and Unix sockets want short paths.
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lab-")))
        self.folder.chmod(0o755)
        self.switch = stack.enter_context(contextlib.closing(Machine("switch")))
        self.switch.run("ip link add hub type bridge; ip link set hub up")
        self.hosts = {name: stack.enter_context(contextlib.closing(Machine(name))) for name in ADDRESSES}
        self.login = self.hosts["login"]
        self.env = {"CUDA_VISIBLE_DEVICES": ""}
        for name, host in self.hosts.items():
            self._plug_in(name, host)

    def scratch(self, name):
        return self.folder / f"tmp-{name}"

    def _plug_in(self, name, host):
        self.scratch(name).mkdir()
        names = self.folder / f"hosts-{name}"
        others = "".join(f"{address} {other}\n" for other, address in ADDRESSES.items() if other != name)
        names.write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n{others}")
        self.switch.run(
            f"ip link add {name} type veth peer name data0 netns {host.pid}; ip link set {name} master hub up"
        )
        host.run(
            f"""
            mount --bind {shlex.quote(str(names))} /etc/hosts
            ip link set lo up
            ip link add adecoy0 type veth peer name adecoy1
            ip address add {DECOY}/16 dev adecoy0; ip link set adecoy0 up; ip link set adecoy1 up
            ip address add {ADDRESSES[name]}/24 dev data0; ip link set data0 up
            """
        )

    def notebook(self, folder, **env):
        """A kernel on the login host."""
        python = self.folder / "login-python"
        inside = shlex.join(self.login.inside("env", "-C")) + f' "$PWD" {shlex.quote(sys.executable)} "$@"'
        python.write_text(f"#!/bin/sh\nexec {inside}\n")
        python.chmod(0o755)
        env = {**self.env, "TMPDIR": str(self.scratch("login")), **env}
        notebook = Notebook(folder, env, str(python))
        notebook.run("%load_ext nbdist")
        return notebook

    @contextlib.contextmanager
    def firewall(self, name, *rules, sets=""):
        """Drops the packets that match a rule. The switch does it, so no sender is told."""
        lines = "\n".join(f"{rule} drop" for rule in rules)
        table = f"table bridge {name} {{ {sets}\nchain f {{ type filter hook forward priority 0;\n{lines}\n}}\n}}"
        self.switch.run(f"echo {shlex.quote(table)} | nft -f -")
        try:
            yield
        finally:
            self.switch.run(f"nft delete table bridge {name}")

    def outage(self, name, seconds=3600):
        """The operating system ends it on time, however busy the machine."""
        cut = f'set cut {{ type ifname; flags timeout; elements = {{ "{name}" timeout {seconds}s }}; }}'
        return self.firewall(name, "iifname @cut", "oifname @cut", sets=cut)

    @contextlib.contextmanager
    def capture(self):
        """Fills a bytearray with the packets that pass the lab's own switch."""
        recorder = subprocess.Popen(
            self.switch.inside(sys.executable, "-c", _RECORD), stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        packets = bytearray()
        recorder.stdout.read(1)
        try:
            yield packets
        finally:
            packets += recorder.communicate()[0]

    def kill_everything_on(self, name):
        processes = self.hosts[name].guests()
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    action(process)
        for folder in self.scratch(name).glob("nbdist-*"):  # as a reboot would
            shutil.rmtree(folder)

    def await_nothing_left(self, names=WORKERS):
        wait_until(lambda: not any(self.hosts[name].guests() for name in names))
        assert [path for name in names for path in self.scratch(name).glob("nbdist-*")] == []
