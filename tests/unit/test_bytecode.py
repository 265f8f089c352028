"""Which method a running frame is calling."""

import sys

import pytest

from nbdist._process.bytecode import method_calls


class Anything:
    """Each attribute is another one, and each call notes which method its caller seems to call."""

    def __init__(self, seen):
        self.seen = seen

    def __getattr__(self, name):
        return self

    def __call__(self, *arguments, **named):
        caller = sys._getframe(1)
        self.seen.append(method_calls(caller.f_code, ("to", "cpu", "cuda")).get(caller.f_lasti, ""))
        return self


@pytest.mark.parametrize(
    ("source", "calls"),
    [
        ("x.cpu()", ["cpu"]),
        ("x.sum().cpu().mean()", ["", "cpu", ""]),
        ("x.to(x.pick(), non_blocking=False)", ["", "to"]),
        ("x.to(x.cpu())", ["cpu", "to"]),
        ("x.to(x.one() if x else x.other(), 2).f()", ["", "to", ""]),
        ("x.to(x.one() if not x else x.other(), 2).f()", ["", "to", ""]),
        ("x.to(None or x.one())", ["", "to"]),
        ("x.to(*[1, 2], **{'a': x.f()})", ["", "to"]),
        ("[each.cuda() for each in [x]]", ["cuda"]),
        ("(x\n.f()\n.to(\n1)\n)", ["", "to"]),
        ("import sys as x2; x.to(x2.maxsize)", ["to"]),
        ("x.cuda.synchronize()", [""]),
        ("x.cuda.synchronize(1, device=2)", [""]),
        ("x.map(x.cpu)", [""]),
        ("x.map(x.cpu, x.f())", ["", ""]),
        ("x.map(x.cpu, x, key=1)", [""]),
        ("kept = x.cpu\nx.f()", [""]),
        ("for _ in range(99): x.cpu()", ["cpu"] * 99),
    ],
)
def test_the_method_that_is_being_called(source, calls):
    seen = []
    exec(source, {"x": Anything(seen)})
    assert seen == calls
