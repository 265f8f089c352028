"""%dist_status, %dist_stacks and %dist_timeline, on real ranks."""

import json
import re

from support import wait_until


def test_status_lists_the_real_processes(notebook):
    pids = re.findall(r"\] (\d+)", notebook.run("%%distributed\nimport os\nos.getpid()").text)
    text = notebook.run("%dist_status").text
    assert len(pids) == 2 and all(re.search(rf"localhost +{pid} +cpu +idle +\d+% +\d+ MiB", text) for pid in pids)


def test_stacks_find_a_rank_that_native_code_has_silenced(notebook):
    notebook.run(
        "%%distributed --background\nimport re\ndef stuck():\n    re.match('(a*)*b', 'a' * 60)\n"
        "stuck() if rank else dist.barrier()"
    )
    try:
        text = wait_until(
            lambda: "rank 0: waiting" in (text := notebook.run("%dist_stacks").text) and "in stuck" in text and text
        )
    finally:
        notebook.run("%dist_interrupt")
    assert "rank 1: running, in native code" in text and "re.match(" in text


def test_the_timeline_of_real_ddp_names_the_straggler_and_saves_a_trace(notebook):
    notebook.run("%%distributed\nimport time\nmodel = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))")
    notebook.run("%%distributed\nfor _ in range(3):\n    time.sleep(0.5 * rank); model(torch.ones(2)).sum().backward()")
    text = notebook.run("%dist_timeline --save trace.json").text
    assert "Rank 1 is the straggler" in text and "all_reduce (DDP gradients)" in text
    events = json.loads((notebook.folder / "trace.json").read_text())["traceEvents"]
    assert [e["args"]["name"] for e in events if e["name"] == "process_name"] == ["rank 0, lane", "rank 1, lane"]
    assert sum(event["name"] == "all_reduce" and event["ph"] == "b" for event in events) == 6
