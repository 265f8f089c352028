"""An exported script computes under torchrun what its notebook did."""

import json

import pytest

from support.exporting import START, exporter


@pytest.fixture
def export(tmp_path, capsys):
    return exporter(tmp_path, capsys)


# Each entry of `seen` is one that pasting the cells into a file would get wrong.
TRICKY = [
    "%load_ext nbdist\n%dist_init -n 3 --env GREETING=hello",
    "%%distributed\nfrom __future__ import annotations\nimport os\nseen = {}\ntorch.manual_seed(rank)\nscale = 100",
    "import torch\nfrom torch import nn",
    "torch.manual_seed(7)",
    "wasted = torch.randn(5)",
    "scale, device, WIDTH = 2, 'elsewhere', int('3')\nnoise = torch.randn(4) * scale\nlabel = f'{device} {scale}'",
    "import os\ntoken = os.urandom(8).hex()\nwith open('runs.txt', 'a') as file:\n    file.write('x')",
    "alias = noise",
    "alias += 1",
    "class Net(nn.Linear):\n    size = WIDTH\n    def __init__(self):\n        super().__init__(WIDTH, 1)\n"
    "def times(x, shift=0):\n    return [x * scale + shift for shift in (shift,)], str(device)\nnet = Net()",
    "items = list(range(7))\n%dist_push noise label token net Net times\n%dist_push items --scatter",
    "%%distributed\nseen.update(noise=noise.tolist(), own=torch.randn(2).tolist(), label=label, scale=scale)\n"
    "seen.update(net=net.weight.tolist(), size=Net.size, times=times(5), items=items, env=os.environ['GREETING'])\n"
    "tokens = [None] * world_size\ndist.all_gather_object(tokens, token)\nseen['tokens'] = len(set(tokens))\n"
    "noise += 50",
    "later = noise + torch.randn(4)\nscale = 9\n%dist_push later\n%dist_push scale -r 1\n"
    "%dist_push items --scatter -r 0,2",
    "%%rank[2]\ntext = '''one\n  two'''\ntorch.linalg.inv(torch.eye(600))\nopen('note.txt', 'w').write(text)",
    "%%distributed\ndist.init_process_group('gloo')\n%time seen['note'] = open('note.txt').read()\n"
    "!true\ndist.destroy_process_group()",
    "%%distributed\nme, rank, dist = rank, 1, 0.5\nseen.update(later=later.tolist(), scale_now=scale, items_now=items)",
    "%dist_mode -e",
    "seen['auto'] = me",
    "%%local\nseen = 'not on the ranks'",
    "# a comment above\n%%rank 0, 1\nseen['some'] = True",
    "import json\njson.dump(seen, open(f'seen-{me}.json', 'w'))",
]


def test_a_script_computes_what_the_notebook_did(new_notebook, export, torchrun, tmp_path):
    for cell in TRICKY[:3]:
        new_notebook.run(cell)
    assert new_notebook.attempt("%%distributed\nmisspelt(seen)").status == "error"
    for cell in TRICKY[3:]:
        new_notebook.run(cell)
    folder = tmp_path / "script"
    folder.mkdir()
    assert "Left out after failing: In[4]" in new_notebook.run("%dist_export -o script/train.py").text
    torchrun(folder / "train.py", ranks=3)

    for rank in range(3):
        in_notebook, in_script = (json.loads((f / f"seen-{rank}.json").read_text()) for f in (tmp_path, folder))
        assert in_script == in_notebook
    assert (folder / "runs.txt").read_text() == "x"

    def code(script):
        return [line for line in script.splitlines() if not line.startswith("#")]

    from_file = export(TRICKY)
    assert code(from_file) == code((folder / "train.py").read_text())
    assert code(new_notebook.run("%dist_export lesson.ipynb").text) == code(from_file)
    assert "UsageError: cannot read nowhere.ipynb" in new_notebook.attempt("%dist_export nowhere.ipynb").text


# Cells that end in `# fails` do.
MOVING = [
    START,
    "import os, sys, torch\nconfig, a, b, c, calls = {'lr': 1}, [1], [1], 1, 0\n"
    "def lr(): return config['lr']\ndef abc(): return [a[0], b[0], c]\n"
    "def count():\n    global calls\n    calls += 1\n"
    "def hook(module, inputs, output): return output * 0 + c\n"
    "net = torch.nn.Identity()\nnet.register_forward_hook(hook)\n%dist_push config lr abc count net",
    "%%distributed\nimport os\nconfig['lr'] = 2\nb[0] = 2\ncount()\nif rank: c = 2\n"
    "seen = [lr(), abc(), calls, net(torch.ones(1)).item()]",
    "a[0] = b[0] = c = 3\ncount(), count()\nhere = [lr(), abc(), calls]\n%dist_push abc count here",
    "%%distributed\nseen += [here, abc(), calls, net(torch.ones(1)).item()]",
    "torch.set_default_dtype(torch.float64)\nwide = torch.ones(1)\n%dist_push wide",
    "%%distributed\ntorch.set_grad_enabled(False)\nseen += [str(wide.dtype), str(torch.ones(1).dtype)]",
    "flag = torch.is_grad_enabled()\n\n%dist_push flag\nlate = 1\n1 / 0\nlate = 2  # fails",
    "%%time\nlate += 10\n%dist_push late\n1 / 0\n%dist_push wide  # fails",
    "%%distributed --background\nraise ValueError",
    "%dist_wait  # fails",
    "%%distributed --background\nimport threading\nthreading.Event().wait()",
    "%dist_export  # fails",
    "%dist_interrupt",
    "%%distributed\nimport json\njson.dump([*seen, flag, late], open(f'seen-{rank}.json', 'w'))",
    "%dist_restart",
    "%dist_push abc",
    "%%distributed\nimport json\njson.dump(abc(), open(f'anew-{rank}.json', 'w'))",
]


def test_a_script_follows_pushed_globals_settings_and_failed_cells(new_notebook, torchrun, tmp_path):
    for cell in MOVING:
        ended = new_notebook.attempt(cell)
        assert (ended.status != "ok") == cell.endswith("# fails"), ended.text
    (tmp_path / "script").mkdir()
    new_notebook.run("%dist_export -o script/train.py")
    torchrun(tmp_path / "script" / "train.py")
    in_notebook, in_script = (
        {f.name: f.read_text() for f in d.glob("*.json")} for d in (tmp_path, tmp_path / "script")
    )
    assert in_script == in_notebook and len(in_script) == 4


def test_the_ranks_of_a_script_follow_the_notebooks_folder_environment_and_path(export, torchrun, tmp_path):
    cells = [
        START,
        "%mkdir data\n%cd data\n%env SPLIT=train",
        "import os, sys\ndef set_up():\n    os.environ['TOKEN'] = os.urandom(8).hex()\n    sys.path.append('more')",
        "set_up()",
        "%%distributed\nimport os, sys\n"
        "open(f'seen-{rank}', 'w').write(' '.join([os.environ['SPLIT'], sys.path[-1], os.environ['TOKEN'],\n"
        "    *set('abcdefghijklm')]))",  # also the order of a set, on which the notebook's ranks agree
    ]
    export(cells, "-o", tmp_path / "train.py")
    torchrun(tmp_path / "train.py")
    first, second = ((tmp_path / "data" / f"seen-{rank}").read_text() for rank in range(2))
    assert first == second and first.startswith("train more ")
