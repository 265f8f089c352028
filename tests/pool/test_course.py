"""Every lesson runs in a real kernel, from top to bottom. Then its exercises are solved."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import psutil
import pytest

from nbdist._cli import main
from support import PATIENCE, is_running, wait_until

ROOT = Path(__file__).parents[2]
LESSONS = sorted((ROOT / "notebooks").glob("*.ipynb"))
MAX_BYTES = 2 * 10**9


def tags(cell):
    return cell.metadata.get("tags", [])


def memory_of(processes):
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            use = process.memory_full_info()
            total += getattr(use, "pss", use.rss)
    return total


def run_lesson(notebook, lesson):
    """Returns the text of its cells."""
    texts, checks, solutions, processes = [], [], [], set()
    for cell in nbformat.read(lesson, as_version=4).cells:
        if "solution" in tags(cell):
            solutions.append(re.search(r"```python\n(.*?)\n```", cell.source, re.DOTALL)[1])
        if cell.cell_type != "code":
            continue
        if "raises-exception" in tags(cell):
            result = notebook.attempt(cell.source)
            assert result.status == "error", result.text
            assert {key: result.report[key] for key in ("kind", "blame")} == cell.metadata["nbdist"], result.text
        else:
            result = notebook.run(cell.source)
        codes = [warning["code"] for report in result.reports[-1:] for warning in report["warnings"]]
        assert codes == cell.metadata.get("nbdist", {}).get("warns", []), result.text
        if "check" in tags(cell):
            checks.append(cell.source)
            assert "Not yet" in result.text and "Correct" not in result.text
        if "plt.show()" in cell.source.splitlines() or cell.source.startswith("draw("):
            assert any("image/png" in output.get("data", {}) for output in result.outputs)
        processes.update(notebook.descendants())
        assert memory_of([notebook.process, *processes]) < MAX_BYTES
        texts.append(result.text)
    for solution, check in zip(solutions, checks, strict=True):
        notebook.run(solution)
        verdict = notebook.run(check).text
        assert "Correct" in verdict and "Not yet" not in verdict
    notebook.run("%dist_shutdown")
    wait_until(lambda: not any(map(is_running, processes)))
    return "".join(texts)


def numbers(pattern, text):
    return [float(number) for number in re.findall(pattern, text)]


def lesson_number(number):
    return LESSONS[number - 1]


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda path: path.stem)
def test_a_lesson_is_saved_clean_and_has_an_exercise(lesson):
    notebook = nbformat.read(lesson, as_version=4)
    nbformat.validate(notebook)
    assert notebook.metadata.kernelspec.name == "python3"
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    roles = [tag for cell in notebook.cells for tag in tags(cell) if tag in ("exercise", "check", "solution")]
    assert roles and roles == ["exercise", "check", "solution"] * (len(roles) // 3)
    links = re.findall(r"\]\((\S+\.ipynb)\)", "".join(cell.source for cell in notebook.cells))
    assert links == [following.name for following in LESSONS[LESSONS.index(lesson) + 1 :][:1]]


def test_the_quickstart_loss_falls(new_notebook):
    losses = numbers(r"loss (\d\.\d+)", run_lesson(new_notebook, lesson_number(1)))
    assert len(losses) == 6 and losses[-1] < losses[0] / 100


def test_the_collectives(new_notebook):
    assert "[100.0, 104.0, 108.0, 112.0]" in run_lesson(new_notebook, lesson_number(2))


def test_data_parallelism_matches_one_process_and_its_export_matches_the_notebook(new_notebook, torchrun, tmp_path):
    final_losses = r"(?:by hand|DDP): final loss (\S+)"
    text = run_lesson(new_notebook, lesson_number(3))
    assert numbers(final_losses, text) == pytest.approx(2 * numbers(r"one process: final loss (\S+)", text), abs=1e-4)

    assert main(["export", str(lesson_number(3)), "-o", str(tmp_path / "train.py")]) == 0
    assert numbers(final_losses, torchrun(tmp_path / "train.py")) == numbers(final_losses, text)


def test_sharding_halves_the_memory(new_notebook):
    text = run_lesson(new_notebook, lesson_number(4))
    assert "blocks.{0-1}.up.weight" in text and "[:, 256:512]" in text
    held = numbers(r"holding (\S+) MB", text)
    whole, fsdp, tensor_parallel = dict.fromkeys(held)
    assert fsdp == pytest.approx(whole / 2, rel=0.01) and fsdp < tensor_parallel < whole


def test_the_pipeline(new_notebook):
    text = run_lesson(new_notebook, lesson_number(5))
    assert "recv" in text, "the timeline shows no wait"
    assert numbers(r"idle for (\d+)%", text)[0] >= 66, "with one microbatch, two of the three stages must wait"


def test_the_clinic_needs_no_restart(new_notebook):
    cells = nbformat.read(lesson_number(6), as_version=4).cells
    kinds = [cell.metadata["nbdist"]["kind"] for cell in cells if "raises-exception" in tags(cell)]
    assert kinds == ["missing", "missing", "mismatch", "deadlock", "died"]
    assert re.findall(r"%dist_(init|restart|reset)", "".join(cell.source for cell in cells)) == ["init"]
    assert run_lesson(new_notebook, lesson_number(6)).count("model is the same on every rank") == 2


def test_several_machines(new_notebook):
    text = run_lesson(new_notebook, lesson_number(7))
    assert "within my host: [2, 3], across hosts: [1, 3]" in text


def test_silent_bugs(new_notebook):
    assert "{'loss': 8.5, 'count': 8.5}" in run_lesson(new_notebook, lesson_number(8))


def test_no_lesson_lacks_a_test():
    assert len(LESSONS) == 8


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
