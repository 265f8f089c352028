"""Every lesson runs in a real kernel, from top to bottom. Then its exercise is answered, wrongly and rightly."""

import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import psutil
import pytest

from nbdist._cli import main
from support import PATIENCE, is_running, wait_until
from support.wrong_answers import OTHER_RIGHT_ANSWERS, WRONG_ANSWERS

ROOT = Path(__file__).parents[2]
INDEX, *LESSONS = sorted((ROOT / "notebooks").glob("*.ipynb"))
MAX_BYTES = 2 * 10**9  # Binder's limit


def tags(cell):
    return cell.metadata.get("tags", [])


def memory_of(processes):
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            use = process.memory_full_info()
            total += getattr(use, "pss", use.rss)
    return total


def cells_of(number):
    return nbformat.read(lesson_number(number), as_version=4).cells


def source_tagged(tag, cells):
    (source,) = (cell.source for cell in cells if tag in tags(cell))
    return source


def run_cell(notebook, cell):
    """Run a cell, and require the verdict and the warnings that its metadata announce."""
    announced = cell.metadata.get("nbdist", {})
    if "raises-exception" in tags(cell):
        result = notebook.attempt(cell.source)
        assert result.status == "error" and result.report["kind"] == announced["kind"], result.text
        if announced["kind"] == "differs":
            cause = result.report["differences"][0]
            assert [cause["phase"], cause["name"]] == announced["cause"], result.text
        else:
            blame = [rank for rank in result.report["blame"] if rank not in announced.get("may_blame", [])]
            assert blame == announced["blame"], result.text
    else:
        result = notebook.run(cell.source)
    if "mistake" not in tags(cell):
        codes = [warning["code"] for report in result.reports[-1:] for warning in report["warnings"]]
        assert codes == announced.get("warns", []), result.text
    if "plt.show()" in cell.source.splitlines() or cell.source.startswith("draw("):
        assert any("image/png" in output.get("data", {}) for output in result.outputs)
    return result


def answer_the_exercise(notebook, number):
    """Try the exercise as it is handed out, then each wrong answer, and then the right ones."""
    cells = cells_of(number)
    solution = re.search(r"```python\n(.*?)\n```", source_tagged("solution", cells), re.DOTALL)[1]

    def verdict_on(answer):
        notebook.run(answer)
        text = notebook.run(source_tagged("check", cells)).text
        (verdict,) = re.findall("Correct|Not yet", text)
        return verdict, text

    assert verdict_on(source_tagged("exercise", cells))[0] == "Not yet"
    for title, edit in WRONG_ANSWERS[number].items():
        assert edit.right in solution, title
        answer = solution.replace(edit.right, edit.wrong)
        if edit.raises:
            notebook.run(answer)
            result = notebook.attempt(source_tagged("check", cells))
            assert result.status == "error" and edit.feedback in result.text, f"{title}: {result.text}"
        else:
            verdict, text = verdict_on(answer)
            assert verdict == "Not yet" and edit.feedback in text, f"{title}: {text}"
    for code, other in [("", ""), *OTHER_RIGHT_ANSWERS.get(number, [])]:
        assert code in solution
        verdict, text = verdict_on(solution.replace(code, other))
        assert verdict == "Correct", text


def run_lesson(notebook, number):
    """Returns the text of its cells."""
    texts, processes = [], set()
    for cell in cells_of(number):
        if cell.cell_type == "code":
            texts.append(run_cell(notebook, cell).text)
            processes.update(notebook.descendants())
            assert memory_of([notebook.process, *processes]) < MAX_BYTES
    answer_the_exercise(notebook, number)
    notebook.run("%dist_shutdown")
    wait_until(lambda: not any(map(is_running, processes)))
    return "".join(texts)


def numbers(pattern, text):
    return [float(number) for number in re.findall(pattern, text)]


def lesson_number(number):
    return LESSONS[number - 1]


def links_in(cells):
    return re.findall(r"\]\((\S+\.ipynb)\)", "".join(cell.source for cell in cells))


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda path: path.stem)
def test_a_lesson_is_saved_clean_and_has_an_exercise(lesson):
    notebook = nbformat.read(lesson, as_version=4)
    nbformat.validate(notebook)
    assert notebook.metadata.kernelspec.name == "python3"
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    roles = [tag for cell in notebook.cells for tag in tags(cell) if tag in ("exercise", "check", "solution")]
    assert roles == ["exercise", "check", "solution"]
    number = LESSONS.index(lesson) + 1
    assert len(WRONG_ANSWERS[number]) >= 3
    links = [link for link in links_in(notebook.cells) if link != INDEX.name]
    assert links == [following.name for following in LESSONS[number:][:1]]


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda path: path.stem)
def test_a_fix_leaves_the_names_of_a_failing_verification_alone(lesson):
    """Otherwise the cell that is meant to fail would pass when it is run again."""
    names = set()
    for cell in nbformat.read(lesson, as_version=4).cells:
        assert names.isdisjoint(re.findall(r"^(?:def )?(\w+)(?: =|\(.*\):)", cell.source, re.MULTILINE))
        if "raises-exception" in tags(cell) and cell.source.startswith("%dist_verify"):
            names.update(re.findall(r"\w+", cell.source))


def test_the_index_leads_to_every_lesson():
    notebook = nbformat.read(INDEX, as_version=4)
    nbformat.validate(notebook)
    assert set(links_in(notebook.cells)) == {lesson.name for lesson in LESSONS}


def test_the_quickstart_loss_falls(new_notebook):
    losses = numbers(r"loss (\d\.\d+)", run_lesson(new_notebook, 1))
    assert len(losses) == 6 and losses[-1] < losses[0] / 100


def test_the_collectives(new_notebook):
    assert "[40., 41., 42., 43.]" in run_lesson(new_notebook, 2)


def test_data_parallelism_matches_one_process_and_its_export_matches_the_notebook(new_notebook, torchrun, tmp_path):
    final_losses = r"(?:by hand|DDP): final loss (\S+)"
    text = run_lesson(new_notebook, 3)
    assert numbers(final_losses, text) == pytest.approx(2 * numbers(r"one process: final loss (\S+)", text), abs=1e-4)

    assert main(["export", str(lesson_number(3)), "-o", str(tmp_path / "train.py")]) == 0
    assert numbers(final_losses, torchrun(tmp_path / "train.py")) == numbers(final_losses, text)


def test_sharding_halves_the_memory(new_notebook):
    text = run_lesson(new_notebook, 4)
    assert "blocks.{0-1}.up.weight" in text and "[:, 256:512]" in text
    held = numbers(r"holding (\S+) MB", text)
    whole, fsdp, tensor_parallel = dict.fromkeys(held)
    assert fsdp == pytest.approx(whole / 2, rel=0.01) and fsdp < tensor_parallel < whole


def test_the_pipeline(new_notebook):
    text = run_lesson(new_notebook, 5)
    assert "recv" in text, "the timeline shows no wait"
    assert numbers(r"idle for (\d+)%", text)[0] >= 66, "with one microbatch, two of the three stages must wait"


def test_the_clinic_needs_no_restart(new_notebook):
    cells = cells_of(6)
    kinds = [cell.metadata["nbdist"]["kind"] for cell in cells if "raises-exception" in tags(cell)]
    assert kinds == ["missing", "missing", "mismatch", "deadlock", "died"]
    assert re.findall(r"%dist_(init|restart|reset)", "".join(cell.source for cell in cells)) == ["init"]
    assert run_lesson(new_notebook, 6).count("model is the same on every rank") == 2


def test_several_machines(new_notebook):
    text = run_lesson(new_notebook, 7)
    assert "within my host: [2, 3], across hosts: [1, 3]" in text


def test_silent_bugs(new_notebook):
    assert "{'loss': 8.5, 'count': 8.5}" in run_lesson(new_notebook, 8)


def test_recomputing_and_bfloat16_shrink_the_activations(new_notebook):
    text = run_lesson(new_notebook, 9)
    plain, recomputed, bfloat16 = dict.fromkeys(numbers(r"at most (\S+) MiB of activations", text))  # once, or per rank
    assert plain == pytest.approx(10, rel=0.1) and bfloat16 == pytest.approx(plain / 2, rel=0.05)
    assert recomputed < plain / 4
    assert "bfloat16: 1 + 100 x 0.001 = 1.000" in text
    assert "`history` holds it" in text and "`losses` holds it" not in text


def test_slow_steps_are_profiled(new_notebook):
    # Which findings a profile has depends on the machine's load.
    assert len(numbers(r"A step takes (\S+)", run_lesson(new_notebook, 10))) == 4


def test_each_stage_of_zero_trains_alike_in_less_memory(new_notebook):
    text = run_lesson(new_notebook, 11)
    runs = dict.fromkeys(re.findall(r"loss (\S+), (\S+) bytes a weight", text))
    baseline = numbers(r"no sharding: loss (\S+),", text)[0]
    like_the_baseline = [float(size) for loss, size in runs if float(loss) == pytest.approx(baseline, abs=2e-4)]
    assert like_the_baseline == [16, 12, 10, 8]
    assert text.count("model differs between the ranks") == text.count("model is the same on every rank") == 1


def test_tensor_parallelism_is_right_forward_before_it_is_right_backward(new_notebook):
    text = run_lesson(new_notebook, 12)
    assert "same output as one process: True" in text and "same output as one process: False" not in text


def test_a_zigzag_shares_ring_attentions_work(new_notebook):
    text = run_lesson(new_notebook, 13)
    assert sorted(numbers(r"in order: .* need (\d+)", text)) == [10, 26, 42, 58]
    assert numbers(r"zigzag: .* need (\d+)", text) == [34] * 4


def test_the_experts_loads_are_uneven(new_notebook):
    text = run_lesson(new_notebook, 14)
    assert "same output as one process: True" in text and "same output as one process: False" not in text
    counts = map(json.loads, re.findall(r"my tokens for each expert: (.*)", text))
    loads = [sum(column) for column in zip(*counts, strict=True)]
    assert sum(loads) == 48 and max(loads) > 2 * min(loads)


def test_the_best_layout_depends_on_the_network(new_notebook):
    text = run_lesson(new_notebook, 15)
    assert re.search(r"data 64 +\d+ +does not fit", text)
    rows = re.findall(r"^(\w.*?) +\d+((?: +\d+\.\d){3})$", text, re.MULTILINE)
    seconds = {name: numbers(r"\S+", times) for name, times in rows}
    best = [min(seconds, key=lambda name: seconds[name][network]) for network in range(3)]
    assert best[0] == "data 64, ZeRO 3" and all("pipeline" in name for name in best[1:])


def test_the_estimate_charges_each_kind_of_traffic_to_its_link():
    (source,) = (cell.source for cell in cells_of(15) if "def estimate" in cell.source)
    names = {}
    exec(source, names)
    estimate = names["estimate"]

    def seconds(network, tensor, pipeline):
        return estimate(network, tensor, pipeline, zero_stage=0, microbatch=1)[1]

    memory = [estimate(100e9, 1, 1, stage, 1)[0] for stage in range(4)]
    assert memory[0] > memory[1] > memory[2] > memory[3]
    assert seconds(25e9, tensor=8, pipeline=1) == seconds(100e9, tensor=8, pipeline=1)
    assert seconds(25e9, tensor=16, pipeline=1) > 2 * seconds(100e9, tensor=16, pipeline=1)
    assert seconds(25e9, tensor=8, pipeline=8) > seconds(100e9, tensor=8, pipeline=8)
    assert estimate(1e6, 8, 8, 3, 1) == estimate(1e6, 8, 8, 0, 1), "a data group of one sends nothing"
    with pytest.raises(ValueError, match="must divide"):
        seconds(100e9, tensor=3, pipeline=1)


def test_no_lesson_lacks_a_test():
    assert len(LESSONS) == 15


@pytest.mark.parametrize(
    ("code", "status", "message"),
    [
        ("print('hello')", 0, "hello"),
        ("1 / 0", 1, "stopped at ZeroDivisionError"),
        (
            "import subprocess; subprocess.run('sleep 600 >/dev/null 2>&1 &', shell=True, start_new_session=True)",
            1,
            "Left behind",
        ),
    ],
    ids=["success", "error", "stray process"],
)
def test_run_notebook(tmp_path, code, status, message):
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)]), tmp_path / "one.ipynb")
    command = [sys.executable, ROOT / "scripts/run_notebook.py", tmp_path / "one.ipynb"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == status and message in done.stdout + done.stderr
