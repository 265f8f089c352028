"""The two notebook tools, each in a real kernel, behind one interface."""

import contextlib
import tempfile
import time

from support.notebook import Notebook

ALL_REDUCE = "dist.all_reduce(torch.ones(1))"


class Tool(Notebook):
    def __init__(self, **env):
        self._folder = tempfile.TemporaryDirectory()
        super().__init__(self._folder.name, {"CUDA_VISIBLE_DEVICES": "", "IPYTHONDIR": self._folder.name, **env})

    def seconds(self, *cells):
        began = time.perf_counter()
        for cell in cells:
            self.run(cell)
        return time.perf_counter() - began

    def megabytes(self):
        return sum(process.memory_full_info().pss for process in self.descendants()) / 1e6

    def close(self):
        with contextlib.suppress(AssertionError):
            self.run(self.stop)
        super().close()
        self._folder.cleanup()


class Nbdist(Tool):
    name, magic, stop = "nbdist", "%%distributed", "%dist_shutdown"
    push, pull = "%dist_push array", "%dist_pull array -r 0"

    def start(self, size):
        return self.seconds(f"%load_ext nbdist\n%dist_init -n {size}", f"{self.magic}\n{ALL_REDUCE}")


class Ipyparallel(Tool):
    name, magic, stop = "ipyparallel", "%%px", "cluster.stop_cluster_sync()"
    push, pull = "client[:].push({'array': array}, block=True);", "array = client[0].pull('array', block=True)"

    def start(self, size):
        return self.seconds(
            f"import ipyparallel\ncluster = ipyparallel.Cluster(n={size}, log_level=40)\n"
            "client = cluster.start_and_connect_sync(activate=True)\n"
            f"client[:].scatter('rank', range({size}), flatten=True, block=True);",
            "%%px\nimport torch, torch.distributed as dist\ntorch.set_num_threads(1)\n"
            f"dist.init_process_group('gloo', 'file://{self.folder}/store', rank=rank, world_size={size})\n"
            f"{ALL_REDUCE}",
        )
