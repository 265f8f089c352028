"""The magic that runs a script on the ranks."""

from __future__ import annotations

import dataclasses
from argparse import Namespace

from IPython.core.magic import line_magic, magics_class

from nbdist._client.scripts import describe_script
from nbdist._errors import OptionError
from nbdist._magics import debugging, environment_sync, observing
from nbdist._magics.notebook import MagicGroup
from nbdist._magics.parsing import option, parsed


@magics_class
class ScriptMagics(MagicGroup):
    @line_magic
    @parsed(
        option("-m", "--module", action="store_true", help="SCRIPT names a module, as for python -m"),
        option("--show", metavar="RANKS", help="display the output of these ranks only; errors always show"),
        option("--timeout", type=float, metavar="SECONDS", help="stop the script after this long; never by default"),
        option("--background", action="store_true", help="return at once; follow with %%dist_wait"),
        *observing.OPTIONS,
        option("command", nargs="*", metavar="SCRIPT ARGS", help="all that follows the script is passed to it"),
        with_command=True,
    )
    def dist_run(self, arguments: Namespace) -> None:
        """Run a script on every rank, as torchrun would, and keep its variables there.

        Example::

            %dist_run train.py --lr 3e-4
            %dist_run -m package.train
        """
        if not arguments.command:
            raise OptionError("name a script, as in %dist_run train.py --lr 3e-4")
        notebook = self.notebook
        (target, *words) = arguments.command
        options = notebook.session.options if notebook.session else notebook.options()
        script = describe_script(target, words, arguments.module, options)  # a typo must not start a pool
        script = dataclasses.replace(script, **observing.fields(arguments, notebook.ignore))
        session = notebook.session_or_default()
        show = notebook.show if arguments.show is None else arguments.show
        shown = None if show is None else session.select(show)
        timeout = notebook.timeout if arguments.timeout is None else arguments.timeout
        script = dataclasses.replace(script, surroundings=environment_sync.describe(session))
        script = dataclasses.replace(script, debugging=debugging.cell_setup(self.shell))
        job = session.begin(script, None, timeout, arguments.background, lambda: notebook.listener(shown))
        if not arguments.background:
            observing.await_result(job, session, arguments)
