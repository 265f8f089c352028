"""The view of `%dist_diff`: which values differ between the ranks."""

from __future__ import annotations

import re

from nbdist._protocol.comparison import Comparison, Entry, Variant
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.report_text import columns_text
from nbdist._views.markup import panel, table, tag
from nbdist._views.parts import View, header, plural

_MAX_ENTRIES = 40
_MAX_VARIANTS = 6
_SEVERAL_NAMES = re.compile(r"[\w.]+(, *[\w.]+)+")
_HEAD = ("value", "ranks", "holds", "largest difference", "not finite")


def comparison_view(comparison: Comparison) -> View:
    summary = _summary(comparison)
    entries = sorted(comparison.entries, key=lambda entry: not _has_non_finite(entry))[:_MAX_ENTRIES]
    lines = [line for entry in entries for line in _lines(entry, comparison.expression)]
    used = [index for index in range(len(_HEAD)) if any(line[index] for line in lines)]
    head = [_HEAD[index] for index in used]
    cells = [[line[index] for index in used] for line in lines]
    notes = []
    if hidden := len(comparison.entries) - len(entries):
        notes.append(f"{hidden:,} more are in nbdist.current().diff({comparison.expression!r}).")
    if comparison.sharded:
        notes.append(f"{plural(comparison.sharded, 'sharded value')} checked only for NaN and inf.")
    if comparison.has_modules and not any(map(_differs, comparison.entries)):
        notes.append("Of a module, this covers parameters, buffers, and public attributes that are plain data.")
    if comparison.uncompared:
        more = ", and more" if len(comparison.uncompared) > _MAX_VARIANTS else ""
        notes.append(f"Not compared: {', '.join(comparison.uncompared[:_MAX_VARIANTS])}{more}.")
    styles = ["code", "span", "code", "span", "span.mark"]
    rows = (
        tag(
            "tr.differs" if line[-1] else "tr",
            (tag("td", tag(styles[index], line[index])) for index in used),
        )
        for line in lines
    )
    tone = "warning" if entries or comparison.uncompared else "good"
    if any(map(_has_non_finite, entries)):
        tone = "fault"
    html = panel(
        header("Diff", summary),
        table(head, rows) if lines else None,
        tag("p.muted", " ".join(notes)) if notes else None,
        tone=tone,
    )
    text = [summary, columns_text([head, *cells]) if lines else "", " ".join(notes)]
    return View("\n\n".join(filter(None, text)), html)


def _summary(comparison: Comparison) -> str:
    differing = [entry for entry in comparison.entries if _differs(entry)]
    non_finite = [entry for entry in comparison.entries if _has_non_finite(entry)]
    name = _as_one_value(comparison.expression)
    findings = []
    if differing:
        odd = {rank for entry in differing for variant in entry.variants[1:] for rank in variant.ranks}
        clear = all(len(entry.variants[0].ranks) > len(odd) for entry in differing)
        where = f"on {name_ranks(odd)}" if clear else "between the ranks"
        total = len(differing) + comparison.equal + comparison.equal_shards
        findings.append(f"differs {where}" + (f", in {len(differing):,} of {total:,} values" if total > 1 else ""))
    else:
        findings.append(_agreement(comparison))
    if non_finite:
        ranks = {rank for entry in non_finite for v in entry.variants if v.non_finite for rank in v.ranks}
        findings.append(f"holds NaN or inf on {name_ranks(ranks)}")
    return f"{name} {', and '.join(findings)}."


def _as_one_value(expression: str) -> str:
    """Bracket `model, optimizer`, so that it can be a sentence's subject."""
    return f"({expression})" if _SEVERAL_NAMES.fullmatch(expression) else expression


def _agreement(comparison: Comparison) -> str:
    """Say "the same" only of what was compared."""
    compared = comparison.equal + comparison.equal_shards
    count = f" ({plural(compared, 'value')})" if compared > 1 else ""
    if comparison.uncompared:
        return "is the same as far as it can be compared" if compared else "cannot be compared"
    if comparison.sharded:
        if compared:
            return f"is partly sharded, and the same in what several ranks hold{count}"
        return "is sharded, so the ranks are meant to differ"
    if comparison.equal_shards:
        return f"is sharded, and each shard is the same on the ranks that hold it{count}"
    return f"is the same on every rank{count}"


def _differs(entry: Entry) -> bool:
    return len(entry.variants) > 1 and not entry.sharded


def _has_non_finite(entry: Entry) -> bool:
    return any(variant.non_finite for variant in entry.variants)


def _lines(entry: Entry, expression: str) -> list[tuple[str, ...]]:
    first, *others = entry.variants
    others.sort(key=lambda variant: not variant.non_finite)
    path = entry.path or expression
    if entry.sharded:
        path += " (sharded)"
    lines = [_line(path, first), *(_line("", variant) for variant in others[: _MAX_VARIANTS - 1])]
    if rest := others[_MAX_VARIANTS - 1 :]:
        ranks = name_ranks(rank for variant in rest for rank in variant.ranks)
        lines.append(("", ranks, plural(len(rest), "other value"), "", ""))
    return lines


def _line(path: str, variant: Variant) -> tuple[str, ...]:
    difference = f"{variant.largest_difference:.3g}" if variant.largest_difference else ""  # NaN is left out of it
    return path, name_ranks(variant.ranks), variant.description, difference, variant.non_finite
