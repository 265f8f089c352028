"""The guard with very many operations pending, or very many tags or groups."""

import pytest


@pytest.fixture(autouse=True)
def _new_ranks(notebook):
    notebook.run("%dist_restart")


def test_a_mismatch_is_found_far_behind_the_leading_rank(notebook):
    cell = """%%distributed
tensors = [torch.ones(4, dtype=torch.int32 if rank and n == 10 else None) for n in range(9000)]
if rank == 1: dist.recv(torch.ones(1), 0)
works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
if rank == 0: dist.send(torch.ones(1), 1)
for work in works: work.wait()"""
    assert notebook.attempt(cell).report["kind"] == "mismatch"


def test_a_pending_operation_is_compared_after_any_number_of_others(notebook):
    cell = """%%distributed
other, post, one = dist.new_group(), dist.irecv if rank else dist.isend, torch.ones(1)
if rank == 0: first = post(torch.ones(4), 1)
for _ in range(66):
    for work in [post(one, 1 - rank, other) for _ in range(1000)]: work.wait()
if rank == 1: first = post(torch.ones(4, dtype=torch.int32), 0)
first.wait()"""
    assert notebook.attempt(cell).report["kind"] == "mismatch"


TAGS = "%%distributed\nfor tag in range(5000): (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank, tag=tag)\n"
FAULTS = {
    "if rank: dist.recv(torch.ones(1), 0, tag=7000)": "missing",
    "if rank: dist.recv(torch.ones(1), 0, tag=4000)": "missing",
    "if rank: dist.recv(torch.ones(1), tag=4000)": "missing",
    "dist.recv(torch.ones(1), 1 - rank, tag=7000)": "deadlock",
    "(dist.recv if rank else dist.send)(torch.ones(1 + rank), 1 - rank, tag=7000)": "mismatch",
}


@pytest.mark.parametrize(("fault", "kind"), FAULTS.items())
def test_faults_are_found_with_a_new_tag_for_each_step(notebook, fault, kind):
    assert notebook.attempt(TAGS + fault).report["kind"] == kind


def test_faults_are_found_after_many_groups_have_come_and_gone(notebook):
    churn = """%%distributed
for _ in range(140):
    dist.barrier(group := dist.new_group())
    dist.destroy_process_group(group)
"""
    notebook.run(churn)
    assert notebook.attempt("%%distributed\nif rank: dist.new_group()").report["kind"] == "missing"
    assert (
        notebook.attempt(churn + "group = dist.new_group()\nif rank: dist.barrier(group)").report["kind"] == "missing"
    )


def test_a_message_with_a_late_tag_may_outlive_its_cell(notebook):
    assert "unmatched" in notebook.run(TAGS + "if rank == 0: work = dist.isend(torch.ones(1), 1, tag=7000)").text
    notebook.run("%%distributed\ndist.recv(torch.ones(1), 0, tag=7000) if rank else work.wait()")


def test_tags_beyond_the_limit_are_named_and_their_messages_not_called_posted(notebook):
    notebook.run("%%distributed\nimport nbdist._guard.guard\nnbdist._guard.guard._MAX_MESSAGE_CHANNELS = 2000")
    assert notebook.run(TAGS).text.count("new tags are not checked") == 1
    cell = notebook.attempt(
        "%%distributed\nif rank: dist.recv(torch.ones(1), 0, tag=7000)",
        stop_when=lambda cell: any(report["kind"] == "waiting" for report in cell.reports),
    )
    assert "new tags are not checked" in cell.text
    assert not any("posted" in report["summary"] for report in cell.reports)


def test_many_dropped_operations_are_one_sentence(notebook):
    cell = "%%distributed\nif rank == 0: works = [dist.isend(torch.ones(1), 1) for _ in range(30)]\nassert rank == 0"
    text = notebook.attempt(cell).text
    assert text.count("dropped") == 1 and "29 more" in text


def test_a_mismatch_shows_the_peers_message_among_hundreds(notebook):
    cell = """%%distributed
if rank == 0:
    works = [dist.isend(torch.ones(2, dtype=torch.int32 if tag == 100 else None), 1, tag=tag) for tag in range(200)]
    for work in works: work.wait()
else:
    for tag in reversed(range(200)): dist.recv(torch.ones(2), 0, tag=tag)"""
    text = notebook.attempt(cell).text
    assert "to rank 1 (tag 100)" in text and "int32 [2]" in text


def test_receives_from_any_source_that_cannot_be_compared_are_said_to_be_unchecked(notebook):
    cell = """%%distributed
tensors = torch.ones(2).int(), torch.ones(3)
if rank: [dist.send(each, 0) for each in tensors]
if rank == 0:
    works = [dist.irecv(each) for each in tensors]
    [work.wait() for work in {}]"""
    assert "not checked" not in notebook.run(cell.format("works")).text
    assert notebook.run(cell.format("works[::-1]")).text.count("not checked") == 1
