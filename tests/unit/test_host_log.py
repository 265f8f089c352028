"""What a process on a host logs of the errors that it swallows."""

import logging

import pytest

from nbdist._process import log


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "logger", type(log.logger)())
    log.write_to(tmp_path, "rank 3")
    return log.Reader(tmp_path)


def fail(what="take a sample"):
    with log.swallowing(what):
        raise ValueError("the user's secret")


@pytest.mark.parametrize(("times", "entries"), [(0, 0), (1, 1), (9, 1), (10, 2), (99, 2), (1000, 4)])
def test_an_error_that_repeats_is_logged_ever_more_rarely(reader, times, entries):
    for _ in range(times):
        fail()
    assert len(reader.new_entries()) == entries
    assert reader.new_entries() == []


def test_an_entry_has_the_class_and_the_place_but_no_message_or_source(reader):
    fail("do\nit")
    line = fail.__code__.co_firstlineno + 2
    assert reader.new_entries() == [f"rank 3: Could not do it: ValueError at {__file__}:{line}"]


def test_the_users_logging_neither_gets_an_entry_nor_turns_it_off(reader, caplog, capfd):
    fail()
    logging.disable()
    try:
        log.logger.warning("Could not read %s", "a file")
    finally:
        logging.disable(logging.NOTSET)
    assert reader.new_entries()[1:] == ["rank 3: Could not read a file"]
    assert (caplog.records, capfd.readouterr()) == ([], ("", ""))


def test_the_file_is_bounded(reader, monkeypatch):
    monkeypatch.setattr(log, "MAX_BYTES", 1000)
    for step in range(1000):
        log.logger.error(f"step {step}")
    assert 1000 <= sum(len(entry) + 1 for entry in reader.new_entries()) < 1100


def test_a_folder_that_cannot_be_written_raises_nothing(reader, tmp_path):
    log.write_to(tmp_path / "gone", "rank 3")
    fail()
    assert log.Reader(tmp_path / "gone").new_entries() == []
