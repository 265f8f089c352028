"""`%dist_verify`, as a line magic and as a cell magic."""

from __future__ import annotations

import re

from IPython.core.magic import line_cell_magic, magics_class, no_var_expand

from nbdist._client.expressions import describe_verification
from nbdist._errors import OptionError
from nbdist._magics.notebook import MagicGroup
from nbdist._magics.parsing import documented, option, plain_errors

_AGAINST = re.compile(r"(?:^|\s)--against(?:=|\s+|$)")
_OTHER_OPTION = re.compile(r"\s*(--?[A-Za-z][\w-]*)")


@magics_class
class VerifyingMagics(MagicGroup):
    @no_var_expand
    @line_cell_magic
    @plain_errors
    @documented(
        option("step", nargs="?", metavar="STEP", help="the code of a forward and backward pass"),
        option("--against", metavar="STEP", help="the same for one process; it comes last"),
    )
    def dist_verify(self, line: str, cell: str | None = None) -> None:
        """Run a forward and backward pass on the ranks and as one process, and compare their gradients.

        Nothing is changed. For layers that are split by hand, and for pipelines, give one process's step with
        --against. As a cell magic, it takes the step as its body.

        Example::

            %dist_verify step(model, batch)
            %dist_verify step(stage, batch) --against plain_step(plain_model, whole_batch)
        """
        step, against = read_line(line)
        if cell is not None and step and not step.startswith("#"):
            raise OptionError(f"the cell's body is the step, so the first line takes only --against, and not {step!r}")
        label = self.cell_label()
        if cell is None:
            request = describe_verification(step, against, label)
        else:
            request = describe_verification(cell, against, label, first_line=2)
        self.notebook.running_session().begin(request, timeout=self.notebook.timeout).result()


def read_line(line: str) -> tuple[str, str | None]:
    """Return the step, and the reference if the line has one."""
    step, *rest = _AGAINST.split(line, maxsplit=1)
    if unknown := _OTHER_OPTION.match(step):
        raise OptionError(f"%dist_verify has no option {unknown[1]}. Write: %dist_verify STEP --against STEP")
    return step.strip(), rest[0].strip() if rest else None
