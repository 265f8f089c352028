from hypothesis import given, settings
from hypothesis import strategies as st

from nbdist._views.merging import HOLD_SECONDS, Merger


def flat(runs):
    return [(ranks, item) for ranks, items in runs for item in items]


def merged(*outputs):
    merger = Merger()
    for rank, lines in enumerate(outputs):
        merger.add(rank, lines, HOLD_SECONDS)
    return flat(merger.release(0.0, set()))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 3), st.text("abc", max_size=4), st.sampled_from([0, 0, 0.01, 0.1]))))
def test_every_rank_keeps_its_lines_in_their_order(steps):
    merger, now, shown = Merger(), 0.0, []
    for rank, lines, pause in steps:
        merger.add(rank, lines, now + HOLD_SECONDS)
        now += pause
        shown += flat(merger.release(now, {0, 1, 2, 3}))
        assert merger.deadline is None or merger.deadline > now - 1e-9
    shown += flat(merger.release(now, set()))
    for rank in range(4):
        printed = "".join(lines for speaker, lines, _ in steps if speaker == rank)
        assert "".join(line for ranks, line in shown if rank in ranks) == printed


def test_a_line_goes_out_as_soon_as_every_active_rank_has_printed_it():
    merger = Merger()
    merger.add(0, ["hello"], HOLD_SECONDS)
    assert merger.release(0.0, {0, 1}) == []
    merger.add(1, ["hello"], HOLD_SECONDS)
    assert merger.release(0.0, {0, 1}) == [((0, 1), ["hello"])]


def test_a_line_of_one_rank_waits_no_longer_than_the_hold():
    merger = Merger()
    merger.add(1, ["alone"], HOLD_SECONDS)
    assert merger.release(0.0, {0, 1}) == []
    assert merger.deadline == HOLD_SECONDS
    assert merger.release(HOLD_SECONDS, {0, 1}) == [((1,), ["alone"])]


def test_a_line_does_not_wait_behind_a_figure():
    merger = Merger()
    merger.add(0, ["figure"], 10.0)
    merger.add(0, ["line"], HOLD_SECONDS)
    assert merger.release(HOLD_SECONDS, {0, 1}) == [((0,), ["figure", "line"])]


def test_an_extra_line_on_one_rank_does_not_spoil_the_merging():
    assert merged("ac", "abc", "ac") == [((0, 1, 2), "a"), ((1,), "b"), ((0, 1, 2), "c")]


def test_blocks_that_differ_stay_in_one_piece():
    assert merged("abz", "cdz") == [((0,), "a"), ((0,), "b"), ((1,), "c"), ((1,), "d"), ((0, 1), "z")]


def test_a_thousand_ranks_share_a_line():
    assert merged(*["a"] * 1024) == [(tuple(range(1024)), "a")]
