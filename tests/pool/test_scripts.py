"""`nbdist run` and `%dist_run`. A start costs seconds, so each job checks several things."""

import gzip
import json
import os
import signal
import subprocess

import pytest

import nbdist
from nbdist._cli import main
from support import PATIENCE, wait_until
from support.scripts import TORCHRUN, finish, launch, started, write

TWO = ("--nproc-per-node", "2")

LOOKS_AROUND = """
import asyncio, atexit, builtins, gzip, json, multiprocessing, pickle, tempfile, threading
import comm

class Item:
    pass

class Items(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return index

def child(item, results):
    results.put((type(item) is Item, Item()))

def at_exit():
    dist.all_reduce(total := torch.ones(1))
    seen["at exit"] = [total.item(), late]
    json.dump(seen, open(f"{sys.argv[1]}-{rank}.json", "w"))

def after_main():
    threading.main_thread().join()
    late.append("thread")

if __name__ == "__main__":
    seen, late = {"had a group": dist.is_initialized(), "environment": dict(os.environ)}, []
    dist.init_process_group("gloo")
    seen |= {"argv": [sys.argv[0], *sys.argv[2:]], "path": sys.path[0], "file": __file__, "comm": comm.OWN}
    seen |= {"names": sorted(globals().keys() - {"__annotations__"}), "threads": torch.get_num_threads()}
    seen |= {"backend": dist.get_backend(), "asyncio": asyncio.run(asyncio.sleep(0, "ran"))}
    seen["IPython"] = [name for name in ("__IPYTHON__", "get_ipython", "display") if hasattr(builtins, name)]
    seen["IPython"] += [name for name in sys.modules if name.startswith(("IPython", "ipykernel"))]
    seen["pickled"] = type(pickle.loads(pickle.dumps(Item()))) is Item
    seen["batches"] = [batch.item() for batch in torch.utils.data.DataLoader(Items(), num_workers=1)]
    if rank == 0:
        results = (spawn := multiprocessing.get_context("spawn")).SimpleQueue()
        spawn.Process(target=child, args=(Item(), results)).start()
        seen["spawned"] = [each is True or type(each) is Item for each in results.get()]
    unclosed = gzip.open(f"{sys.argv[1]}-{rank}.gz", "wt")
    unclosed.write("whole")
    temporary = tempfile.TemporaryDirectory(dir=".", prefix="temporary")
    threading.Thread(target=after_main).start()
    atexit.register(at_exit)
"""
OF_ONE_RUN = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE"}


def test_a_script_finds_what_it_finds_under_torchrun(tmp_path):
    write(tmp_path, LOOKS_AROUND, "code/job.py")
    (tmp_path / "code/comm.py").write_text("OWN = True")  # ipykernel has imported a package of that name
    options = ("--nproc_per_node=2", "--role", "trainer", "--rdzv_id", "7", "--rdzv-backend=c10d", "code/job.py")
    options = ("--rdzv-endpoint", "localhost:0", *options)
    words = ("--lr", "a b", "-m", "--tee", "${local_rank}")
    env = {"PET_MAX_RESTARTS": "1", "OMP_NUM_THREADS": None}
    with started(tmp_path, *options, "theirs", *words, launcher=TORCHRUN, env=env) as torchrun:
        job, theirs = launch(tmp_path, *options, "ours", *words, env=env), finish(torchrun)
    assert (job.returncode, job.stdout, job.stderr, theirs.returncode) == (0, b"", "", 0), theirs.stderr
    for rank in range(2):
        ours, theirs = (json.loads((tmp_path / f"{who}-{rank}.json").read_text()) for who in ("ours", "theirs"))
        environment, expected = ours.pop("environment"), theirs.pop("environment")
        assert ours == theirs
        assert ours["at exit"] == [2.0, ["thread"]]
        assert environment.keys() >= OF_ONE_RUN
        different = {name for name, _ in environment.items() ^ expected.items()} - OF_ONE_RUN
        assert {n for n in different if not (n.startswith("TORCH_NCCL_") or n.endswith("_SOCKET_IFNAME"))} == set()
        assert gzip.decompress((tmp_path / f"ours-{rank}.gz").read_bytes()) == b"whole"
    assert not list(tmp_path.glob("temporary*"))


def test_output_passes_unchanged_and_an_exit_with_zero_is_a_success(tmp_path):
    write(
        tmp_path,
        """
        import atexit
        dist.init_process_group("gloo")
        import __main__
        print("the same", __main__.__spec__.name, sys.path[0] == os.getcwd(), os.path.basename(sys.argv[0]))
        dist.barrier()
        if rank == 0:
            sys.exit(0)
        sys.stdout.buffer.write(b"\\xff\\x00\\r\\x1b[1m\\n" + "é123456789\\n".encode() * 500_000 + b"no end")
        print("an error", file=sys.stderr)
        atexit.register(print, "skipped")
        try:
            os._exit(0)
        finally:
            print("skipped")
        """,
        "package/job.py",
    )
    job = launch(tmp_path, "--report", "report.json", "-m", "package.job", env={"PET_NPROC_PER_NODE": "2"})
    assert (job.returncode, job.stderr) == (0, "an error\n")
    line = b"the same package.job True job.py\n"
    assert job.stdout.count(line) == 2
    assert job.stdout.replace(line, b"") == b"\xff\x00\r\x1b[1m\n" + "é123456789\n".encode() * 500_000 + b"no end"
    assert json.loads((tmp_path / "report.json").read_text())["kind"] == "ok"


def test_an_exit_with_zero_that_bypasses_python_is_a_success_unless_a_peer_needs_the_rank(tmp_path):
    write(
        tmp_path,
        """
        import ctypes
        dist.init_process_group("gloo")
        pids = [None, None]
        dist.all_gather_object(pids, os.getpid())
        if rank == 0:
            os.execvp("true", ["true"])
        while os.path.exists(f"/proc/{pids[0]}"):
            time.sleep(0.01)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            dist.barrier()
        print("went on")
        ctypes.CDLL(None)._exit(0)
        """,
    )
    job = launch(tmp_path, *TWO, "--max-restarts", "1", "job.py")
    assert (job.returncode, job.stdout) == (0, b"went on\n"), job.stderr
    assert "HangError: rank 1 still needed rank 0, which exited with status 0" in job.stderr


def test_each_fault_ends_an_attempt_with_its_report(tmp_path):
    write(
        tmp_path,
        """
        import datetime, threading
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=4 if attempt == 3 else 600))
        print("attempt", attempt)
        if rank == 1:
            threading.Thread(target=lambda: time.sleep(600), daemon=True).start()
            eval(["sys.exit(0)", "os._exit(0)", "os._exit(3)", "time.sleep(600)", "1 / 0"][attempt])
        time.sleep(600) if attempt == 4 else dist.barrier()
        """,
    )
    logs = ("--log-dir", "logs", "-t", "1", "--local_ranks_filter", "1", "--duplicate-stdout-filters", "4,5")
    job = launch(tmp_path, *TWO, "--max-restarts", "4", *logs, "--report", "report.html", "job.py")
    reports = job.stderr.split("nbdist: starting again")
    assert job.returncode == 1
    missing = "rank 0 waits in barrier #1 for rank 1, which has finished the script"
    expected = (missing, missing, "rank 1 exited with status 3", "Timed out", "rank 1 raised ZeroDivisionError")
    assert [text for text, report in zip(expected, reports, strict=True) if text not in report] == [], job.stderr
    assert "job.py, line 10" in reports[-1]
    assert "%dist" not in job.stderr
    page = (tmp_path / "report.html").read_text()
    assert page.index("Attempt 5 of 5") < page.index("ZeroDivisionError") < page.index("exited with status 3")
    assert job.stdout.decode().splitlines() == [f"[default1]:attempt {number}" for number in range(5)]
    (run,) = (tmp_path / "logs").iterdir()
    assert (run / "attempt_2/0/stdout.log").read_text() == "attempt 2\n"
    assert (run / "attempt_4/filtered_stdout.log").read_text() == "[default1]:attempt 4\n"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_signals_reach_the_handlers_and_one_rank_s_end_does_not_cut_another_s_short(tmp_path, ending):
    write(
        tmp_path,
        """
        import signal
        dist.init_process_group("gloo")

        def note(number, frame):
            open(f"{signal.Signals(number).name}-{rank}", "w").close()

        def end(number, frame):
            note(number, frame)
            if rank == 0:
                os._exit(5)
            while not os.path.exists("SIGHUP-1"):
                time.sleep(0.01)
            print("saved")
            sys.exit(0)

        for number, handler in {"SIGUSR1": note, "SIGHUP": note, "SIGINT": end, "SIGTERM": end}.items():
            signal.signal(signal.Signals[number], handler)
        open(f"ready-{rank}", "w").write(str(os.getpid()))
        dist.barrier() if rank == 0 else time.sleep(600)
        """,
    )

    def both_made(name):
        return all((tmp_path / f"{name}-{rank}").exists() for rank in range(2))

    with started(tmp_path, *TWO, "job.py", stderr=subprocess.STDOUT) as process:
        wait_until(lambda: both_made("ready"))
        process.send_signal(signal.SIGUSR1)
        wait_until(lambda: both_made("SIGUSR1"))
        process.send_signal(ending)
        wait_until(lambda: both_made(ending.name) and not os.path.exists(f"/proc/{(tmp_path / 'ready-0').read_text()}"))
        process.send_signal(signal.SIGHUP)
        job = finish(process)
    assert job.returncode == 1
    assert job.stdout.decode().startswith(f"nbdist: {ending.name} ended the job")
    assert f"\nsaved\nInterrupted: {ending.name} ended the job" in job.stdout.decode()


def test_a_pool_runs_a_script_afresh_and_keeps_its_variables(tmp_path, pool):
    session = pool(2)
    (tmp_path / "settings.py").write_text("SCALE = 1")
    write(tmp_path, "from settings import SCALE", "folder_without_init/scales.py", head="")
    write(
        tmp_path,
        """
        import datetime, signal, threading
        from folder_without_init import scales
        assert "earlier" not in globals() and not dist.is_initialized()
        dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=10))
        signal.signal(signal.SIGUSR1, print)
        total = torch.tensor([int(sys.argv[1]) * scales.SCALE])
        threading.Thread(target=dist.all_reduce, args=(total,)).start() if sys.argv[2:] == [] else None
        def doubled():
            return 2 * total.item()
        if sys.argv[2:] and rank == 1:
            os._exit(0)
        if sys.argv[2:]:
            dist.barrier()
        """,
    )
    session.run("earlier = 'kept'")
    session.run_script(tmp_path / "job.py", 2)
    assert session.run("earlier, doubled()").results == dict.fromkeys(range(2), "('kept', 8)")
    (tmp_path / "settings.py").write_text("SCALE = 100")
    with pytest.raises(nbdist.HangError) as raised:
        session.run_script(tmp_path / "job.py", 3, "leave")
    assert (raised.value.report.kind, raised.value.report.blame) == ("missing", [1])
    assert session.pull("total") == [300, 300]
    session.run_script(tmp_path / "job.py", 1)
    later = "total = torch.ones(1); dist.all_reduce(total); doubled(), signal.getsignal(signal.SIGUSR1) is print"
    assert session.run(later).results == dict.fromkeys(range(2), "(4.0, False)")
    timeout = "dist.group.WORLD._get_backend(device).options._timeout.days"
    assert int(session.run(timeout).results[0]) > 1


IN_FUNCTIONS = """
import concurrent.futures, weakref
scale = "the script's"
def train(rate):
    assert not any(earlier() for earlier in models), "an earlier trial is still in memory"
    model = torch.nn.Linear(1, 1)
    models.append(weakref.ref(model))
    optimizer = torch.optim.SGD(model.parameters(), rate)
    optimizer.step()
    assert rate < 3
def main(rate):
    dist.init_process_group("gloo")
    scale = mine = "main's"
    log = open(f"{__file__}.{rank}", "w")
    log.write("written")
    workers = concurrent.futures.ThreadPoolExecutor()
    workers.submit(int)
    for trial in (0.1, 0.2):
        train(trial)
    train(rate)
    dist.destroy_process_group()
if __name__ == "__main__":
    models = []
    main(float(sys.argv[1]))
"""


def test_the_variables_of_the_functions_that_end_a_script_are_kept(tmp_path, pool):
    session = pool(2)
    write(tmp_path, IN_FUNCTIONS)
    session.run("mine = 'a cell'")
    for rate in (1, 2):
        session.run_script(tmp_path / "job.py", rate, timeout=PATIENCE)
        assert session.pull("optimizer.defaults['lr'], rate, model is models[-1]()") == [(rate, rate, True)] * 2
        session.run("rate += 10", ranks=1)
    assert session.pull("scale, main_scale, mine, main_mine", 0) == ("the script's", "main's", "a cell", "main's")
    assert (tmp_path / "job.py.1").read_text() == "written"
    with pytest.raises(nbdist.RankError, match="rate < 3"):
        session.run_script(tmp_path / "job.py", 3, timeout=PATIENCE)
    assert session.pull("optimizer.defaults['lr'], model is models[-1]()") == [(3, True)] * 2


def test_a_script_s_settings_end_with_it_and_those_of_cells_stay(tmp_path, pool):
    (tmp_path / "on_import.py").write_text("import os; os.environ['IMPORTED'] = 'yes'")
    write(
        tmp_path,
        """
        import logging, on_import
        found = [os.getcwd(), os.getenv("OWN"), os.getenv("CELLS"), os.getenv("IMPORTED")]
        found += [str(torch.get_default_dtype()), torch.is_grad_enabled(), torch.get_num_threads()]
        os.chdir(os.path.dirname(__file__))
        logging.basicConfig(filename=f"{sys.argv[1]}.log", format="%(message)s")
        logging.getLogger(__name__).addHandler(logging.FileHandler(f"{sys.argv[1]}.log"))
        logging.getLogger(__name__).warning(sys.argv[1])
        os.environ.update(OWN="script", CELLS="script")
        torch.set_default_dtype(torch.float64), torch.set_grad_enabled(False), torch.set_num_threads(3)
        """,
    )
    session = pool(1)
    session.run("import os; os.environ['CELLS'] = 'cell'; folder = os.getcwd(); torch.set_num_threads(2)")
    for name in "ab":
        session.run_script(tmp_path / "job.py", name)
        assert session.pull("found", 0) == [session.pull("folder", 0), None, "cell", "yes", "torch.float32", True, 2]
    assert [(tmp_path / f"{name}.log").read_text() for name in "ab"] == ["a\na\n", "b\nb\n"]


def test_each_script_has_accelerate_to_itself(tmp_path, pool):
    pytest.importorskip("accelerate")
    write(
        tmp_path,
        """
        from accelerate import Accelerator
        globals().update({name: Accelerator(cpu=True, mixed_precision=name) for name in sys.argv[1:]})
        """,
    )
    session = pool(1)
    for precisions in (["no"], ["bf16"], []):
        session.run_script(tmp_path / "job.py", *precisions)
    later = "bf16.prepare(torch.nn.Linear(1, 1)); no.mixed_precision, bf16.mixed_precision"
    assert session.run(later).results == {0: "('no', 'bf16')"}


def test_a_short_time_out_that_a_script_catches_is_no_hang(tmp_path, pool):
    write(
        tmp_path,
        """
        import datetime
        dist.init_process_group("gloo")
        hasty = dist.new_group(timeout=datetime.timedelta(seconds=2))
        try:
            outcome = dist.barrier(hasty) if rank == 0 else "absent"
        except RuntimeError as error:
            outcome = str(error)
        dist.barrier()
        """,
    )
    session = pool(2)
    session.run_script(tmp_path / "job.py")
    assert "Timed out" in session.pull("outcome", 0)
    session.run("dist.barrier(hasty)")


def test_a_kept_job_is_debugged_from_a_notebook_and_then_runs_scripts_there(new_notebook, tmp_path):
    name = f"job-{os.getpid()}"
    write(
        tmp_path,
        """
        import IPython
        assert (IPython.get_ipython() is None) == (sys.argv[2] == "1")

        def step(secret):
            return secret // (int(sys.argv[2]) - rank)

        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor([step(40 + rank)]))
        """,
    )
    try:
        job = launch(tmp_path, *TWO, "--keep", name, "--report", "report.json", "job.py", "--s", "1")
        report = json.loads((tmp_path / "report.json").read_text())
        assert (job.returncode, report["kind"], report["blame"]) == (1, "error", [1]), job.stderr
        assert main(["run", "--keep", name, str(tmp_path / "job.py")]) == 2  # it would replace what was kept
        attach, debug = report["commands"]
        new_notebook.run(f"%load_ext nbdist\n{attach} --allow-rerun")
        shown = new_notebook.run(debug, answers=["p secret + 1000", "c"]).text
        assert "step()" in shown and "1041" in shown
        new_notebook.run("%dist_run --show 0 job.py --s 2")
        new_notebook.run("%%distributed\nassert total.item() == 61 and IPython.get_ipython() is get_ipython()")
        assert "no script 'typo.py'" in new_notebook.attempt("%dist_run typo.py").text
    finally:
        main(["stop", name])
