import io
import itertools

from hypothesis import given, settings
from hypothesis import strategies as st
from tqdm import tqdm

from nbdist._views.screen import SECONDS_TO_SETTLE, Screen


def lines_of(*chunks):
    screen = Screen()
    return [line for chunk in chunks for line in screen.feed(chunk, 0.0)] + screen.close()


def cut(text, places):
    edges = [0, *sorted(place % (len(text) + 1) for place in places), len(text)]
    return [text[start:end] for start, end in itertools.pairwise(edges)]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("ab é", max_size=4)), st.sampled_from(["\n", "\r\n"]), st.lists(st.integers(0, 99)))
def test_plain_lines_come_out_whole_however_they_arrive(lines, ending, places):
    assert lines_of(*cut("".join(line + ending for line in lines), places)) == lines


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["ab", "c", " ", "\n", "\r", "\b", "\x1b[A", "\x1b[2B", "\x1b[K", "\x1b[?25l"])),
    st.lists(st.integers(0, 199)),
)
def test_the_outcome_does_not_depend_on_where_the_pipe_splits_the_text(tokens, places):
    text = "".join(tokens)
    assert lines_of(*cut(text, places)) == lines_of(*text)


def test_a_finished_line_is_given_at_once_and_an_unfinished_one_is_live():
    screen = Screen()
    assert screen.feed("one\ntw", 0.0) == ["one"]
    assert screen.live == ["tw"]


def test_overwriting_follows_a_terminal():
    assert lines_of("abc\rX\n", "abc\b\bY\n", "abc\r\x1b[KZ\n") == ["Xbc", "aYc", "Z"]


def test_colours_stay():
    assert lines_of("\x1b[3", "1mred\x1b[0m\n") == ["\x1b[31mred\x1b[0m"]


def test_a_bar_becomes_a_line_once_the_cursor_has_stayed_below_it():
    screen = Screen()
    assert screen.feed("\r1/2\r2/2\n\rnext", 5.0) == []
    assert screen.settle(5.0) == []
    assert screen.deadline == 5.0 + SECONDS_TO_SETTLE
    assert screen.settle(screen.deadline) == ["2/2"]
    assert screen.live == ["next"]


def test_nested_tqdm_leaves_only_the_outer_bar():
    file, screen, lines, most_rows = io.StringIO(), Screen(), [], 0
    options = {"file": file, "mininterval": 0, "bar_format": "{desc}{n}/{total}"}
    for _ in tqdm(range(3), "outer", **options):
        for _ in tqdm(range(5), "inner", leave=False, **options):
            lines += screen.feed(file.getvalue(), 0.0) + screen.settle(100.0)
            file.truncate(file.seek(0))
            most_rows = max(most_rows, len(screen.live))
    assert most_rows == 2
    assert lines + screen.feed(file.getvalue(), 0.0) + screen.close() == ["outer3/3"]


def test_tqdm_at_a_position_leaves_each_bar_once():
    for position in range(4):
        file, screen = io.StringIO(), Screen()
        for epoch in range(3):
            for _ in tqdm(range(5), f"epoch {epoch}", file=file, position=position, mininterval=0):
                pass
        lines = screen.feed(file.getvalue(), 0.0) + screen.close()
        assert [line[:13] for line in lines] == [f"epoch {epoch}: 100%" for epoch in range(3)]
