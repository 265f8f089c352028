"""The processes that sequences share, since starting them takes longer than a sequence."""

import contextlib
import json
import shutil
import uuid
from pathlib import Path

import nbdist
from support.notebook import Notebook
from support.sequences.reference import Reference

_FORGET_NBDIST = """
%unload_ext nbdist
import sys
for name in [name for name in sys.modules if name.partition(".")[0] == "nbdist"]:
    del sys.modules[name]
"""


class Stage:
    """A kernel, a kept pool of each size, and the undisturbed runs. All of them work in one folder."""

    def __init__(self, folder):
        self.folder = folder
        shutil.copy(Path(__file__).with_name("probe.py"), folder)
        self.reference = Reference(folder)
        self.notebook = Notebook(folder)
        self._prefix = f"sequences-{uuid.uuid4().hex[:8]}"
        self._sizes = set()

    def pool_name(self, ranks):
        self._sizes.add(ranks)
        return f"{self._prefix}-{ranks}"

    def restart_kernel(self):
        """As Jupyter does it: an interrupt, a request to shut down, and a new process."""
        self.notebook.manager.shutdown_kernel()
        self.notebook.client.stop_channels()
        self.notebook = Notebook(self.folder)

    def import_nbdist_anew(self):
        """A quick stand-in for `restart_kernel`, after which nbdist remembers nothing."""
        self.notebook.run(_FORGET_NBDIST)

    def evaluate(self, expression):
        """A value of the kernel's, which must suit JSON."""
        cell = self.notebook.run(f"import json, nbdist\nprint('<value>' + json.dumps({expression}) + '</value>')")
        return json.loads(cell.text.partition("<value>")[2].partition("</value>")[0])  # a report may come beside it

    def start_afresh(self):
        """So that a finding cannot cause another in the next sequence."""
        self._end_kernel_and_pools()
        self.notebook = Notebook(self.folder)

    def _end_kernel_and_pools(self):
        self.notebook.close()
        while self._sizes:
            with contextlib.suppress(nbdist.OptionError, nbdist.DistributedError):  # it has ended already
                nbdist.attach(f"{self._prefix}-{self._sizes.pop()}", quiet=True).shutdown()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._end_kernel_and_pools()
        self.reference.close()
