"""Counts the requests to the store in a steady step. They would all go to one process, however many ranks there are."""

import contextlib
import re

from speed.sides import HERE, TwoHosts


def requests(rounds):
    with contextlib.ExitStack() as stack:
        hosts = TwoHosts(stack)
        login = hosts.lab.login
        notebook = stack.enter_context(hosts.lab.notebook(hosts.lab.folder))
        notebook.run(f"%dist_init --hosts gpu1:8,gpu2:8 --ssh-config {hosts.ssh_config} --env OMP_NUM_THREADS=1")
        notebook.run(f"%%distributed\n{(HERE / 'workloads.py').read_text()}")
        notebook.run("%%distributed\nstep = fsdp2(device)\nfor _ in range(4): step()")
        port = re.search(r"port (\d+)", notebook.run("%%rank 0\nprint('port', os.environ['MASTER_PORT'])").text)[1]
        for _ in range(rounds):
            before = _packets_to(login, port)
            assert before, "the store is not on this port"
            notebook.run("%%distributed\nstep()")
            packets = _packets_to(login, port) - before
            yield "Requests to the store in an FSDP2 step, 16 ranks", "packets", "nbdist", packets
        notebook.run("%dist_shutdown")


def _packets_to(host, port):
    return sum(map(int, re.findall(r"data_segs_in:(\d+)", host.run(f"ss -Htin sport = :{port}"))))
