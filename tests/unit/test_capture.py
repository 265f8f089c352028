import re

import pytest

from nbdist._host.capture import Capture


@pytest.fixture
def emitted():
    return []


@pytest.fixture
def capture(tmp_path, emitted):
    return Capture(tmp_path / "rank.log", 20_000, lambda stream, text: emitted.append((stream, text)))


def test_a_character_split_between_reads_survives_and_bad_bytes_are_replaced(capture, emitted):
    for chunk in (b"caf\xc3", b"\xa9 \xff\n"):
        capture.feed("stdout", chunk, 0.0)
    assert "".join(text for _, text in emitted) == "café \ufffd\n"


def test_a_flood_keeps_head_and_tail_and_accounts_for_the_rest(capture, emitted, tmp_path):
    whole = "".join(f"line {number}\n" for number in range(100_000))
    for start in range(0, len(whole), 4096):
        capture.feed("stdout", whole[start : start + 4096].encode(), 1.0)
    assert capture.deadline is not None
    capture.flush()
    *head, (kind, note), (_, tail) = emitted
    head = "".join(text for _, text in head)
    assert kind == "note" and str(tmp_path / "rank.log") in note
    assert whole.startswith(head) and whole.endswith(tail) and tail.startswith("line ")
    assert len(head) + int(re.search(r"[\d,]+", note)[0].replace(",", "")) + len(tail) == len(whole)
    assert (tmp_path / "rank.log").read_text() == whole


def test_an_hour_of_progress_bar_is_never_cut(capture, emitted):
    for tenth in range(36_000):
        capture.feed("stderr", f"\r{'█' * 60} {tenth}/36000 [00:00<00:00, 10.00it/s]".encode(), tenth / 10)
    assert capture.deadline is None and len(emitted) == 36_000


def test_the_output_survives_a_log_that_cannot_be_written(tmp_path, emitted):
    capture = Capture(tmp_path / "gone" / "rank.log", 10, lambda stream, text: emitted.append(text))
    capture.feed("stdout", b"a\n" + b"b\n" * 10_000, 0.0)
    capture.flush()
    assert emitted[0] == "a\n" and "As much as could be logged" in emitted[1]
