"""What the guard cannot keep track of, it names."""

import pytest


@pytest.fixture(autouse=True)
def _new_ranks(notebook):
    notebook.run("%dist_restart")


def backlog(count, odd_one=None):
    """Rank 1 begins only when rank 0 has posted all."""
    return f"""%%distributed
tensors = [torch.ones(4, dtype=torch.int32 if rank and n == {odd_one} else None) for n in range({count})]
if rank == 1: dist.recv(torch.ones(1), 0)
works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
if rank == 0: dist.send(torch.ones(1), 1)
for work in works: work.wait()"""


def test_a_mismatch_is_found_far_behind_the_leading_rank(notebook):
    assert notebook.attempt(backlog(9000, odd_one=10)).report["kind"] == "mismatch"


def test_a_backlog_beyond_the_limit_is_named_once_in_each_cell(notebook):
    for count, notices in ((8000, 0), (8300, 1), (8300, 1)):
        assert notebook.run(backlog(count)).text.count("may go unnoticed") == notices


def test_unchecked_tags_are_named_and_their_messages_not_called_posted(notebook):
    loop = "for tag in range(4200): (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank, tag=tag)"
    assert "new tags are not checked" in notebook.run(f"%%distributed\n{loop}").text
    cell = notebook.attempt(
        "%%distributed\nif rank: dist.recv(torch.ones(1), 0, tag=5000)",
        stop_when=lambda cell: any(report["kind"] == "waiting" for report in cell.reports),
    )
    assert "new tags are not checked" in cell.text
    assert not any("posted" in report["summary"] for report in cell.reports)
