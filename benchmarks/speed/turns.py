"""What each rank of a side runs: it takes one turn of a workload for each request, in plain torch."""

import gc
import json
import socket
import threading
import time

import torch
import torch.distributed as dist


def serve(path, workloads, device):
    """Answers requests on the Unix socket at `path`, which reaches across network namespaces, until it closes."""
    assert torch.get_num_threads() == 1, "a side with more threads than the others cannot be compared"
    clocks = issuing_clocks(device)
    current = None
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        for line in connection.makefile():
            name, count = json.loads(line)
            if name != current:
                step = None
                gc.collect()  # so that no turn pays for freeing the previous model
                torch.manual_seed(dist.get_rank())
                step = workloads[name](device)
                current = name
            times = take_turn(step, count, device, clocks)
            connection.sendall(f"{json.dumps(times)}\n".encode())
    dist.destroy_process_group()


def issuing_clocks(device):
    """The CPU clocks of the threads that issue work: this one, and the one on which autograd serves a GPU."""
    threads = {threading.get_ident()}
    probe = torch.zeros((), device=device, requires_grad=True)
    probe.register_hook(lambda _: threads.add(threading.get_ident()))
    probe.sin().backward()
    return [time.pthread_getcpuclockid(thread) for thread in threads]


def take_turn(step, count, device, clocks):
    """Returns the mean seconds of a step, by the wall clock and by the CPU clocks."""
    dist.barrier()
    wall_began = time.perf_counter()
    cpu_began = sum(map(time.clock_gettime, clocks))
    for _ in range(count):
        step()
    cpu = sum(map(time.clock_gettime, clocks)) - cpu_began
    if device.type == "cuda":
        torch.cuda.synchronize()  # or its kernels would run in the next side's turn
    wall = time.perf_counter() - wall_began
    return {"wall": wall / count, "cpu": cpu / count}
