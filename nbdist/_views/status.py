"""The view of `%dist_status`: each rank's process, state and load."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from nbdist._protocol.ranks import sentence
from nbdist._protocol.report_text import columns_text
from nbdist._protocol.state import State
from nbdist._protocol.status import RankStatus
from nbdist._views.markup import Content, panel, table, tag
from nbdist._views.parts import View, header, in_words, size, state_label

_MAX_ROWS = 128
_HEAD = ("rank", "host", "pid", "device", "state", "CPU", "memory", "GPU", "GPU load", "GPU memory", "of this rank")
_COLUMNS_WITHOUT_GPUS = 7


def status_view(rows: Sequence[RankStatus], description: str) -> View:
    counts = collections.Counter(row.state for row in rows)
    summary = f"{sentence(description)}: {', '.join(f'{count} {in_words(state)}' for state, count in counts.items())}."
    shown = sorted(sorted(rows, key=lambda row: counts[row.state])[:_MAX_ROWS], key=lambda row: row.rank)
    head = _HEAD if any(row.gpu for row in rows) else _HEAD[:_COLUMNS_WITHOUT_GPUS]
    hidden = len(rows) - len(shown)
    note = f"{hidden} more ranks are in nbdist.current().status()." if hidden else ""
    text = columns_text([head, *(_cells(row)[: len(head)] for row in shown)])
    html = panel(
        header("Pool", summary),
        table(head, (tag("tr", _html_cells(row)[: len(head)]) for row in shown)),
        tag("p.muted", note) if note else None,
        tone="fault" if counts.keys() & {State.DEAD, State.STOPPED} else "good",
        tools=True,
    )
    return View("\n\n".join(filter(None, [summary, text, note])), html)


def _cells(row: RankStatus) -> list[str]:
    gpu = row.gpu
    return [
        str(row.rank),
        row.host,
        str(row.pid or "–"),
        row.device,
        in_words(row.state),
        "–" if row.cpu_percent is None else f"{max(0.0, row.cpu_percent):.0f}%",
        "–" if row.memory is None else size(row.memory),
        f"{gpu.index}: {gpu.name}" if gpu else "–",
        f"{gpu.load}%" if gpu and gpu.load is not None else "–",
        f"{size(gpu.memory_used)} of {size(gpu.memory_total)}" if gpu and gpu.memory_total else "–",
        "–" if row.gpu_memory is None else size(row.gpu_memory),
    ]


def _html_cells(row: RankStatus) -> list[Content]:
    gpu = row.gpu
    meters = {
        "CPU": row.cpu_percent,
        "GPU load": gpu.load if gpu else None,
        "GPU memory": 100 * gpu.memory_used / gpu.memory_total if gpu and gpu.memory_total else None,
    }
    cells: list[Content] = []
    for title, text in zip(_HEAD, _cells(row), strict=True):
        full = meters.get(title)
        meter = None if full is None else tag("span.meter", style=f"--full:{min(100, max(0, full)):.0f}%")
        cells.append(tag("td.number", meter, state_label(row.state) if title == "state" else text))
    return cells
