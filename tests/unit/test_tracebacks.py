"""Exceptions, stacks and faulthandler's dumps as data."""

import json
import sys
import textwrap
import traceback
from multiprocessing.pool import RemoteTraceback

import pytest

from nbdist._guard.guard import Released
from nbdist._process import frames
from nbdist._process.stack_dumps import split_dump
from nbdist._protocol.facts import Frame, cell_file
from nbdist._rank.evidence import tracebacks, wrapped_errors

CELL = cell_file("In[7]", 1)


class UnprintableError(Exception):
    def __str__(self):
        raise SystemExit


class BadNotesError(Exception):
    @property
    def __notes__(self):
        raise ValueError


def raised(code, **names):
    with pytest.raises(BaseException) as caught:
        exec(compile(code, CELL, "exec"), names)
    return caught.value


def after(earlier, later):
    later.__context__ = earlier
    return later


@pytest.mark.parametrize(
    ("error", "fields"),
    [
        (ValueError("no"), {"type": "ValueError", "message": "no", "induced": "", "cause": None}),
        (ValueError("\udc80"), {"message": "\\udc80"}),
        (ValueError("a" * 4000 + "b" * 4000), {"message": "a" * 3000 + "\n…\n" + "b" * 3000}),
        (UnprintableError(), {"message": "<its __str__ failed>"}),
        (BadNotesError("kept"), {"message": "kept"}),
        (NameError("gone", name="model"), {"undefined": "model"}),
        (AttributeError("gone", name="model"), {"undefined": ""}),
        (SyntaxError("bad", (CELL, 3, 1, "")), {"message": "bad", "frames": (Frame("In[7]", 3, ""),)}),
        (RuntimeError("Connection reset by peer"), {"induced": "peer"}),
        (OSError("Connection reset by peer"), {"induced": ""}),
        (after(RuntimeError("Connection closed by peer"), KeyError()), {"induced": "peer"}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_fields_of_a_failure(error, fields):
    failure = tracebacks.describe(error)
    assert {name: getattr(failure, name) for name in fields} == fields


@pytest.mark.parametrize(
    ("code", "causes"),
    [
        ("raise KeyError from OSError()", ["OSError"]),
        ("try: 1 / 0\nexcept Exception: raise KeyError", ["ZeroDivisionError"]),
        ("try: 1 / 0\nexcept Exception: raise KeyError from None", []),
        ("error = KeyError()\nraise error from error", ["KeyError"] * 3),
    ],
)
def test_the_causes_of_a_failure(code, causes):
    failure = tracebacks.describe(raised(code))
    found = []
    while failure := failure.cause:
        found.append(failure.type)
    assert found == causes


def printed(code):
    return "".join(traceback.format_exception(raised(code)))


REAL = printed("raise KeyError('label')")
CHAINED = printed("try: 1 / 0\nexcept Exception: raise __import__('json').JSONDecodeError('two\\nlines', '', 0)")
RULE = "=" * 60


@pytest.mark.parametrize(
    ("message", "cause", "title", "earlier"),
    [
        (f"Caught KeyError in DataLoader worker process 0.\nOriginal {REAL}", None, "KeyError: 'label'", None),
        (
            f"\n{RULE}\ntrain FAILED\n  traceback : {textwrap.indent(REAL, '  ').lstrip()}  \n{RULE}",
            None,
            "KeyError: 'label'",
            None,
        ),
        ("a copy", RemoteTraceback(f'\n"""\n{REAL}"""'), "KeyError: 'label'", None),
        (f"Process 0:\n{CHAINED}", None, "JSONDecodeError: two\nlines: line 1 column 1 (char 0)", "ZeroDivisionError"),
        (f"{'x' * 9000}\n{REAL}{'=' * 9000}", None, "KeyError: 'label'", None),
    ],
    ids=["DataLoader", "torchelastic", "a pool", "a chain", "a long message"],
)
def test_an_error_of_another_process_takes_its_wrappers_place(message, cause, title, earlier):
    library = {"error": RuntimeError(message), "cause": cause}
    exec(compile("def reraise(): raise error from cause", "/env/site-packages/lib.py", "exec"), library)
    failure = tracebacks.describe(raised("\n\nreraise()", **library))
    assert (f"{failure.type}: {failure.message}", failure.cause and failure.cause.type) == (title, earlier)
    assert (failure.frames[-1].file, failure.frames[-1].line) == ("In[7]", 2 if earlier else 1)


def test_a_traceback_that_the_user_quotes_in_another_process_does_not_replace_the_error():
    quoting = (
        'Traceback (most recent call last):\n  File "/data/own.py", line 3, in read\nOSError: cannot read shard 3:\n'
    )
    found = wrapped_errors.printed_in(f"Caught OSError in a worker.\nOriginal {quoting}{REAL}")
    assert (found.type, found.message) == ("OSError", "cannot read shard 3:")


@pytest.mark.parametrize("message", [f"my job failed:\n{REAL}", "Traceback (most recent call last):\nnothing"])
def test_the_users_own_words_stay(message):
    assert tracebacks.describe(raised("raise OSError(message)", message=message)).message == message


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs ExceptionGroup")
def test_a_group_lists_its_members():
    error = raised("raise ExceptionGroup('a', [KeyError(1), ExceptionGroup('b', [OSError(2)])])")
    assert tracebacks.describe(error).message.splitlines()[1:] == [
        "  KeyError: 1",
        "  ExceptionGroup: b (1 sub-exception)",
        "    OSError: 2",
    ]


@pytest.mark.parametrize(
    ("error", "was_released"),
    [
        (Released("a hang"), True),
        (after(Released("a hang"), KeyError()), True),
        (RuntimeError("a hook has raised Released: a hang"), True),
        (type("Released", (Exception,), {})(), False),
        (UnprintableError(), False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_which_errors_stem_from_a_release(error, was_released):
    assert tracebacks.was_released(error) == was_released


@pytest.mark.parametrize(
    ("file", "is_the_users", "shown"),
    [
        (CELL, True, "In[7]"),
        ("/home/ada/train.py", True, "/home/ada/train.py"),
        ("<frozen runpy>", False, "<frozen runpy>"),
        ("/env/site-packages/torch/nn/module.py", False, "torch/nn/module.py"),
        ("/usr/dist-packages/numpy/core.py", False, "numpy/core.py"),
        (json.__file__, False, "json/__init__.py"),
        (frames.__file__, False, "nbdist/_process/frames.py"),
        ("/tmp/torchinductor_ada/kernel.py", False, "/tmp/torchinductor_ada/kernel.py"),
        (f"/cache/c{'a' * 51}.py", False, f"/cache/c{'a' * 51}.py"),
    ],
)
def test_whose_file_it_is(file, is_the_users, shown):
    frame = frames.make_frame(file, 1, "f")
    assert (frame.user, frame.file) == (is_the_users, shown)


def test_a_package_beside_the_users_files_is_known_by_its_record(tmp_path):
    (tmp_path / "lib-1.0.dist-info").mkdir()
    (tmp_path / "lib-1.0.dist-info/RECORD").write_text("lib/core.py,,\n")
    assert not frames.is_user_file(str(tmp_path / "lib/core.py"))
    assert frames.is_user_file(str(tmp_path / "train.py"))


USER = Frame("In[7]", 1, "<module>")
LIBRARY = Frame("torch/nn/module.py", 2, "forward", user=False)
OURS = Frame("nbdist/_guard/tap.py", 3, "post", user=False)


@pytest.mark.parametrize(
    ("stack", "kept"),
    [
        ([LIBRARY, OURS], []),
        ([LIBRARY, USER, OURS, LIBRARY], [USER, LIBRARY]),
        ([USER] * 100 + [LIBRARY], [USER] * 59 + [LIBRARY]),
    ],
)
def test_which_frames_are_shown(stack, kept):
    assert frames.trim(stack) == tuple(kept)


def dump(header, *files):
    lines = [f'  File "{file}", line {line} in f' for line, file in enumerate(files, 1)]
    return "\n".join([f"{header} (most recent call first):", *lines, ""])


@pytest.mark.parametrize(
    ("text", "before", "places"),
    [
        ("", "", []),
        ("last words\n", "last words", []),
        (dump("Stack", "/inner.py", CELL, "<frozen runpy>"), "", [("In[7]", 2), ("/inner.py", 1)]),
        ("Fatal\n\n" + dump("Current thread 0x1", "/a.py") + dump("Thread 0x2", "/b.py"), "Fatal", [("/b.py", 1)]),
    ],
)
def test_a_dump_gives_the_main_threads_stack(text, before, places):
    found_before, stack = split_dump(text)
    assert (found_before, [(frame.file, frame.line) for frame in stack]) == (before, places)
