from pathlib import Path

from nbdist._cli import main

LESSONS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


def test_the_course_is_copied_and_nothing_is_overwritten(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["demo"]) == 0
    copies = sorted((tmp_path / "nbdist-course").iterdir())
    assert [copy.read_bytes() for copy in copies] == [lesson.read_bytes() for lesson in LESSONS]

    copies[0].write_text("my answers")
    copies[1].unlink()
    capsys.readouterr()
    assert main(["demo", "nbdist-course"]) == 0
    assert copies[0].read_text() == "my answers" and copies[1].read_bytes() == LESSONS[1].read_bytes()
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[:3]] == ["kept", "copied", "kept"]


def test_a_file_in_the_folders_place_is_an_error(tmp_path, capsys):
    (tmp_path / "taken").write_text("mine")
    assert main(["demo", str(tmp_path / "taken")]) == 2
    assert "a file has that name" in capsys.readouterr().err
