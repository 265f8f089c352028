"""A hang that begins in the middle of a long cell, on many simulated ranks around the real coordinator."""

import dataclasses
import pickle
import time

from nbdist._launch.options import Options
from nbdist._protocol import clients
from nbdist._protocol.requests import Code
from support.simulation import Simulation
from support.world import World


class LateHang(World):
    """With `is_timed`, the world's clock also advances by the CPU time of the coordinator, which unpickles replies."""

    def __init__(self, chance, size, is_timed=False):
        self.is_timed = is_timed
        self.snapshots_taken = 0
        self._hung = {}
        super().__init__(chance, Options(size, hosts="one,two,three,four"))
        assert self.finish(self.submit(clients.Start())).error is None

    def seconds_to_the_verdict(self, kind, after):
        """Run a cell that hangs after these seconds. A rank that takes no part in the hang has finished long before."""
        views = Simulation.at_scale(kind, len(self.ranks)).views()
        words = " ".join("spin" if view.blocking else "pass" for view in views)
        self.submit(clients.Run(Code(words, "cell"), tuple(self.ranks), None))
        self.run_until(bool, after)
        self._hung = {view.rank: view.snapshot for view in views}
        began = self.now
        assert self.run_until(lambda: self.pool.job.verdict, 100)
        assert self.pool.job.verdict.kind == kind
        return self.now - began

    def _start_coordinator(self, setup):
        super()._start_coordinator(setup)
        handle = self.core.handle

        def timed_handle(events, now):
            if not (self.is_timed and self._hung):
                return handle(events, now)
            pickles = [pickle.dumps(event) for event in events]
            began = time.process_time()
            commands = handle([pickle.loads(each) for each in pickles], now)
            self.now += time.process_time() - began
            return commands

        self.core.handle = timed_handle

    def _snapshot(self, rank):
        self.snapshots_taken += 1
        if rank.number in self._hung:
            return dataclasses.replace(self._hung[rank.number], cell=rank.cell, version=rank.version + 1)
        return super()._snapshot(rank)
