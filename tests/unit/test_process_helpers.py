"""Stepping outside the running event loop, and acting after an import."""

import asyncio
import importlib
import importlib.util
import sys

import pytest

from nbdist._process import after_import
from nbdist._process.event_loops import own_event_loop


@pytest.mark.parametrize("depth", [1, 2])
def test_a_task_can_run_another_loop_and_go_on(depth):
    """A pause may come inside a script's own `asyncio.run`."""

    async def nested(levels):
        if not levels:
            return "inner"
        before = asyncio.get_running_loop(), asyncio.current_task()
        with own_event_loop() as loop:
            result = loop.run_until_complete(nested(levels - 1))
        assert loop.is_closed()
        assert (asyncio.get_running_loop(), asyncio.current_task()) == before
        return result

    assert asyncio.run(nested(depth)) == "inner"


@pytest.mark.parametrize(
    ("steps", "calls"),
    [("register import", 1), ("import register", 1), ("register find", 0), ("register cancel import", 0)],
)
def test_the_function_is_called_once_the_module_is_whole(tmp_path, monkeypatch, steps, calls):
    (tmp_path / "awaited_module.py").write_text("is_whole = True")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    for step in steps.split():
        if step == "register":
            cancel = after_import.register(
                "awaited_module", lambda: seen.append(sys.modules["awaited_module"].is_whole)
            )
        elif step == "cancel":
            cancel()
        elif step == "find":
            importlib.util.find_spec("awaited_module")
        else:
            importlib.import_module("awaited_module")
    sys.modules.pop("awaited_module", None)
    assert seen == [True] * calls
