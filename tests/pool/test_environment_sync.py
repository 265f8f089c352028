"""The ranks follow the notebook's folder, environment and search path."""

SHOW = "%%distributed\nimport os\nprint(os.path.basename(os.getcwd()), *map(os.getenv, {!r}.split()))"


def test_the_ranks_follow_changes_and_keep_their_own(new_notebook, tmp_path):
    notebook = new_notebook
    for folder in ("data", "own", "lib"):
        (tmp_path / folder).mkdir()
    (tmp_path / "data/near.py").touch()
    (tmp_path / "lib/far.py").touch()
    notebook.run(
        "import os, sys\n%env GONE=old\n%load_ext nbdist\n"
        "%dist_init -n 2 --env CUDA_VISIBLE_DEVICES= --env GIVEN=pool\n"
        "%cd data\n%env FIRST=1"
    )
    notebook.run("os.environ.update(RANK='9', GIVEN='notebook')\ndel os.environ['GONE']\nsys.path.append('../lib')")
    text = notebook.run(SHOW.format("FIRST GONE GIVEN RANK") + "\nimport near, far").text
    assert "[0] data 1 None pool 0" in text and "[1] data 1 None pool 1" in text
    assert "their own RANK" in text and "GIVEN that --env" in text

    notebook.run("%%rank 0\nos.chdir('../own')\nos.environ['FIRST'] = 'mine'")
    notebook.run("%dist_restart 1\n%dist_mode -e")
    notebook.run("%env SECOND=2")
    text = notebook.run(SHOW.format("FIRST SECOND").partition("\n")[2] + "\nimport far").text
    assert "[0] own mine 2" in text and "[1] data 1 2" in text

    notebook.run("%cd ..\n%env FIRST=3")
    assert f"[0-1] {tmp_path.name} 3" in notebook.run(SHOW.format("FIRST")).text


def test_a_value_that_a_cell_spells_out_travels_and_one_from_a_file_does_not(new_notebook, tmp_path):
    (tmp_path / "vault").write_text("hush")
    new_notebook.run("from nbdist._magics import environment_sync as s\nhistory = s._History(s._look())")
    new_notebook.run("%env RUN=first try\nimport os\nos.environ['STRIPE'] = open('vault').read()")
    sent = new_notebook.run("print(history.update(s._look(), s.Options(hosts='far.invalid')))").text
    assert "'first try'" in sent and "RUN was sent" in sent
    assert "hush" not in sent and "STRIPE may be private" in sent
