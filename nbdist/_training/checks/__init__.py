"""Checks training for the bugs that raise nothing. No check adds a collective.

One engine runs the checks of `catalog.py` in each cell or script, under one of two policies. Under "warn" a check only
gathers facts, which the coordinator turns into warnings, and no step waits for a GPU. "stop" is `--check`: it adds the
checks that end the cell at its first NaN or divergence.

To add a warning, write a class like this one in a file here, and list it in `catalog.py`. Its fact and its code go in
`_protocol/observations.py`, and its wording in `_diagnosis/warnings`.

    class ZeroRateCheck(Check):
        code = "zero-rate"

        def __init__(self, cell: Cell) -> None:
            self._cell = cell
            self._found: dict[Subject, ZeroRate] = {}
            cell.keep(events.before_step.subscribe(self._before_step, AT_RISK))

        def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
            if all(group["lr"] == 0 for group in optimizer.param_groups):
                subject = self._cell.namer.subject_of(optimizer)
                self._found[subject] = ZeroRate(subject)

        def facts(self) -> Iterable[Fact]:
            return self._found.values()
"""
