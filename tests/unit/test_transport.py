"""The user's values as bytes, and back."""

import contextlib
import subprocess
import sys

import pytest
import torch

from nbdist._transport import namespaces, values, wire


def moved(value):
    parts = values.dump({"value": value}, {})
    return values.load([bytearray(part) for part in parts], {}, "cpu")["value"]


def namespace_of(code):
    namespace = {"__name__": "__main__"}
    exec(code, namespace)
    return namespace


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(1.5),
        torch.empty(0, 3),
        torch.arange(6, dtype=torch.bfloat16),
        torch.arange(6).view(2, 3).t(),
        torch.arange(24.0).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
        torch.tensor([1 + 2j]).conj(),
        torch.nn.Parameter(torch.ones(2)),
        torch.nn.Parameter(torch.ones(2), requires_grad=False),
    ],
)
def test_a_tensor_arrives_as_it_was(tensor):
    copy = moved(tensor)
    assert torch.equal(copy, tensor)
    assert (type(copy), copy.dtype, copy.requires_grad) == (type(tensor), tensor.dtype, tensor.requires_grad)
    assert copy.stride() == tensor.stride()


@pytest.mark.parametrize(
    ("spans", "storages"),
    [([(0, 4), (4, 8)], 2), ([(0, 4), (3, 8)], 1), ([(0, 9), (1, 2), (7, 8)], 1), ([(1, 3), (2, 4), (8, 9)], 2)],
)
def test_only_views_that_overlap_share_memory_afterwards(spans, storages):
    whole = torch.arange(10.0)
    copies = moved([whole[start:stop] for start, stop in spans])
    assert [copy.tolist() for copy in copies] == [list(range(*span)) for span in spans]
    assert len({copy.untyped_storage().data_ptr() for copy in copies}) == storages


@pytest.mark.parametrize(
    ("sender", "receiver", "result"),
    [
        ("k = 2\ndef f(): return k", "", 2),
        ("k = 2\ndef f(): return k", "k = 3", 3),
        ("k = 2\ndef g(): return k\ndef f(): return [g() for _ in 'a'][0]", "", 2),
        ("import functools\n@functools.cache\ndef f(): return 4", "", 4),
        ("class C:\n  k = 5\ndef f(): return C.k", "", 5),
    ],
)
def test_a_function_brings_the_globals_that_the_receiver_lacks(sender, receiver, result):
    sender = namespace_of(sender)
    receiver = namespace_of(receiver)
    before = dict(receiver)
    parts = values.dump({"f": sender["f"]}, sender)
    arrival = values.unpack(parts, receiver, "cpu", before.__contains__)
    assert receiver == before
    with contextlib.ExitStack() as undo:
        namespaces.assign(arrival, receiver, undo)
        assert receiver["f"]() == result
    assert receiver == before


@pytest.mark.parametrize(
    ("code", "used"),
    [("f = (x for x in 'a')", None), ("k = 1\nbad = (x for x in 'a')\ndef f(): return k, bad", "bad")],
)
def test_the_global_that_cannot_be_pickled_is_named(code, used):
    sender = namespace_of(code)
    with pytest.raises(values.Unpicklable) as raised:
        values.dump({"f": sender["f"]}, sender)
    assert (raised.value.name, raised.value.used) == ("f", used)


@pytest.mark.parametrize(
    ("value", "signature"),
    [
        (torch, "torch"),
        (len, "builtins:len"),
        (1, "1"),
        (None, "None"),
        ("a" * 200, None),
        ([], None),
        (lambda: 0, None),
    ],
)
def test_only_imports_and_small_constants_have_a_signature(value, signature):
    assert namespaces.signatures({"x": value}) == {"x": signature}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (wire.to_line("hello"), "hello"),
        (b"a banner without its newline" + wire.to_line("hello"), "hello"),
        (b"a banner\n", None),
        (wire.to_line("hello")[:-3], None),
    ],
)
def test_only_a_whole_marked_line_holds_a_message(line, message):
    assert wire.from_line(line) == message


def test_what_a_notebook_or_a_waiting_script_loads_imports_no_torch():
    modules = "nbdist._transport.values, nbdist._host.compiler, nbdist._rank.scripts.waiting_service"
    code = f"import sys, {modules}, nbdist._rank.debugging.prompts; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
