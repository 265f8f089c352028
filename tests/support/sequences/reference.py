"""What a sequence is compared with: undisturbed runs, in pools that nothing else happens to."""

import contextlib
import os
import shutil

import nbdist
from support import PATIENCE

STATE = "__import__('probe').state(vars(__import__('__main__')))"
"""An expression for a rank's state. It needs no variable, since a replaced rank has none."""

_STEPS_AHEAD = 24


class Reference:
    def __init__(self, folder):
        self._folder = folder
        self._sessions = {}
        self._built = {}
        self._runs = {}
        self._copies = 0

    def states(self, workload, cuts, step, place):
        """Each rank's state at a mark, or None if the run does not pass it.

        At each step in `cuts` the run leaves its loop and begins the cell again. That is all that follows from
        losing the position of a loader.
        """
        cuts = tuple(sorted(cut for cut in cuts if cut <= step))
        last_step, by_rank = self._runs.get((workload, cuts), (-1, None))
        if last_step <= step:
            last_step = step + _STEPS_AHEAD
            by_rank = self._record(workload, cuts, last_step)
            self._runs[workload, cuts] = (last_step, by_rank)
        if (step, place) not in by_rank[0]:
            return None
        return [states[step, place] for states in by_rank]

    def saved_states(self, workload, saves):
        """What someone else gets from a folder of saves. It is read from a copy, so that looking changes nothing."""
        session = self._session(workload)
        if self._built.get(workload.ranks) != workload:
            self._build(workload)
        self._copies += 1
        copy = self._folder / f"copy-{self._copies}"
        with contextlib.suppress(shutil.Error):  # an older save may be removed meanwhile
            shutil.copytree(saves, copy)
        try:
            session.restore(source=copy)
        finally:
            shutil.rmtree(copy)
        return session.pull(STATE)

    def close(self):
        for session in self._sessions.values():
            session.shutdown()

    def _record(self, workload, cuts, last_step):
        session = self._session(workload)
        self._build(workload)
        code = f"probe.recording = probe.Recording({cuts}, {last_step})\n"
        code += f"probe.recording.run(globals(), {workload.train!r})"
        session.run(code, timeout=PATIENCE)
        return session.pull("probe.recording.states")

    def _build(self, workload):
        session = self._session(workload)
        session.run(f"import probe\nfor name in probe.VARIABLES: globals().pop(name, None)\n{workload.build}")
        self._built[workload.ranks] = workload

    def _session(self, workload):
        if workload.ranks not in self._sessions:
            environment = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
            session = nbdist.start(workload.ranks, quiet=True, env=environment)
            self._sessions[workload.ranks] = session
            session.run(f"import sys\nsys.path.append({os.fspath(self._folder)!r})")
        return self._sessions[workload.ranks]
