"""The guard on against the guard off. Two pools stay alive and take short turns."""

import contextlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import nbdist
from clusters.lab import Lab
from clusters.servers import start_sshd

SET_UP = """
import statistics, time
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
def milliseconds(work, count):
    samples = []
    for _ in range(count):
        began = time.perf_counter()
        work()
        samples.append(time.perf_counter() - began)
    return 1e3 * statistics.median(samples)
def sharded_step(layers):
    mesh = init_device_mesh(device.type, (world_size,))
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(layers))).to(device)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer, batch = torch.optim.Adam(model.parameters()), torch.randn(64, 256, device=device)
    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    for _ in range(4):
        step()
    return step
def messages(count):
    post = dist.irecv if rank else dist.isend
    dist.barrier()
    began = time.process_time()
    for work in [post(one, 1 - rank) for _ in range(count)]:
        work.wait()
    return 1e6 * (time.process_time() - began) / count
one = torch.zeros(1, device=device)
"""
FSDP = "milliseconds(step, 5)"
ALL_REDUCE = "milliseconds(lambda: dist.all_reduce(one), 301)"
SIDES = {"nbdist": True, "guard off": False}


@contextlib.contextmanager
def _pools():
    with contextlib.ExitStack() as stack:
        options = {"quiet": True, "env": {"OMP_NUM_THREADS": "1"}}
        pools = {who: stack.enter_context(nbdist.start(2, guard=on, **options)) for who, on in SIDES.items()}
        for pool in pools.values():
            pool.run(SET_UP)
        yield {who: lambda code, pool=pool: pool.run(code).results.get(0) for who, pool in pools.items()}


def _turns(pools, measure, unit, expression, count):
    for turn in range(count):
        for who in sorted(pools, reverse=turn % 2):
            yield measure, unit, who, float(pools[who](expression))


def one_host(rounds):
    for _ in range(rounds):
        with _pools() as pools:
            for run in pools.values():
                run("step = sharded_step(12)")
            yield from _turns(pools, "FSDP2 step, one host", "ms", FSDP, 16)
            for count in (2000, 20_000):
                measure = f"CPU time for each of {count:,} `isend`s before a wait"
                yield from _turns(pools, measure, "µs", f"messages({count})", 2)


def nccl(rounds):
    """On the emulator, whose kernels are threads of the same process. So it counts the calling thread alone."""
    cell = """
torch.cuda.synchronize()
began = time.thread_time()
for _ in range(200):
    dist.all_reduce(one)
1e6 * (time.thread_time() - began) / 200"""
    with _pools() as pools:
        for run in pools.values():
            run("assert dist.get_backend() == 'nccl', 'this part needs two GPUs, or the emulator'")
            run(cell)
        yield from _turns(pools, "CPU time of the thread that calls NCCL's all_reduce", "µs", cell, 10 * rounds)


def two_hosts(rounds):
    with contextlib.ExitStack() as stack:
        lab = Lab(stack)
        config = start_sshd(lab)

        def start(hosts, guard=True):
            notebook = stack.enter_context(lab.notebook(Path(tempfile.mkdtemp(dir=lab.folder))))
            options = f"hosts={hosts!r}, ssh_config={str(config)!r}, guard={guard}, env={{'OMP_NUM_THREADS': '1'}}"
            notebook.run(f"import nbdist\npool = nbdist.start(quiet=True, {options})\npool.run({SET_UP!r});")
            return notebook

        def runner(notebook):
            return lambda code: notebook.run(f"print(pool.run({code!r}).results.get(0))").text.splitlines()[-1]

        for _ in range(rounds):  # new pools, since where the scheduler puts a pool's threads can move its times by 20%
            notebooks = {who: start("gpu1:1,gpu2:1", on) for who, on in SIDES.items()}
            pools = {who: runner(notebook) for who, notebook in notebooks.items()}
            for run in pools.values():
                run("step = sharded_step(12)")
            yield from _turns(pools, "One-element all_reduce, two hosts", "ms", ALL_REDUCE, 16)
            yield from _turns(pools, "FSDP2 step, two hosts", "ms", FSDP, 16)
            with _delayed(lab, "gpu2", 0.001):
                yield from _turns(pools, "FSDP2 step, two hosts, 1 ms of delay each way", "ms", FSDP, 6)
            for notebook in notebooks.values():
                notebook.run("pool.shutdown()")

        run = runner(start("gpu1:8,gpu2:8"))
        run("step = sharded_step(12)")
        port = run("import os; int(os.environ['MASTER_PORT'])")
        for _ in range(rounds):
            before = _packets_to(lab.login, port)
            run("step()")
            packets = _packets_to(lab.login, port) - before
            yield "Requests to the store in an FSDP2 step, 16 ranks", "packets", "nbdist", packets


def _packets_to(host, port):
    return sum(map(int, re.findall(r"data_segs_in:(\d+)", host.run(f"ss -Htin sport = :{port}"))))


@contextlib.contextmanager
def _delayed(lab, name, seconds):
    """Through a process of our own, since not every kernel has netem."""
    for host in lab.hosts.values():  # fewer packets for it to carry
        host.run("ip link set data0 mtu 65000")
    lab.switch.run(
        f"""
        for port in {" ".join(lab.hosts)}; do ip link set $port mtu 65000; done
        ip link add beyond type bridge; ip link set beyond up
        ip tuntap add mode tap name near; ip link set near mtu 65000 master hub up
        ip tuntap add mode tap name far; ip link set far mtu 65000 master beyond up
        """
    )
    command = lab.switch.inside(sys.executable, Path(__file__).with_name("delay_line.py"), "near", "far", seconds)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as line:
        line.stdout.readline()
        lab.switch.run(f"ip link set {name} master beyond")
        try:
            yield
        finally:
            lab.switch.run(f"ip link set {name} master hub; for link in near far beyond; do ip link delete $link; done")
