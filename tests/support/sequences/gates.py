"""Holds a training at a chosen line of a chosen step. `probe.mark` is the ranks' side of it."""

import contextlib
import fcntl
import json
import threading

_SECONDS_BETWEEN_STEPS = 0.05


class Gate:
    """A locked file that is named after the step and the place. Each rank appends its state as it arrives."""

    def __init__(self, folder, ranks):
        self.step = None
        self.place = None
        self._folder = folder
        self._ranks = ranks
        self._file = None
        folder.mkdir(exist_ok=True)

    def move_to(self, step, place):
        """Close the new gate before the old one opens, so that no rank runs past it."""
        file = (self._folder / f"{step}-{place}").open("w")
        fcntl.flock(file, fcntl.LOCK_EX)
        self.open()
        self._file = file
        self.step = step
        self.place = place

    def open(self):
        if self._file:
            self._path.unlink()
            fcntl.flock(self._file, fcntl.LOCK_UN)
            self._file.close()
            self._file = None

    def states(self):
        """By rank, or None until all have arrived."""
        lines = self._path.read_text().split("\n")[:-1]
        by_rank = dict(map(json.loads, lines))
        if len(by_rank) < self._ranks:
            return None
        return [by_rank[rank] for rank in range(self._ranks)]

    def set_enough(self, is_enough):
        """Whether the loop is to end at its next chance. No rank may be about to ask, or they would disagree."""
        if is_enough:
            (self._folder / "enough").touch()
        else:
            (self._folder / "enough").unlink(missing_ok=True)

    @contextlib.contextmanager
    def step_by_step(self):
        """Let the training creep on, for a command that waits for the end of a step."""
        done = threading.Event()

        def creep():
            while not done.wait(_SECONDS_BETWEEN_STEPS):
                if self._path.stat().st_size:  # one rank is enough, since nbdist may be holding the others
                    self.move_to(self.step + 1, "forward")

        thread = threading.Thread(target=creep)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    @property
    def _path(self):
        return self._folder / f"{self.step}-{self.place}"
