"""What a script sets for its process: under `nbdist run` it takes effect, and under `%dist_run` it does not leak."""

import json
import os

import psutil
import pytest

import nbdist
from nbdist._cli import main
from support.moved_names import without_name
from support.scripts import TORCHRUN, finish, launch, started, write

TWO = ("--standalone", "--nproc-per-node", "2")
WITHOUT_TORCH = "import os, sys, time\nrank = int(os.environ['RANK'])\n"


def test_variables_that_a_script_sets_before_importing_torch_take_effect_as_under_torchrun(tmp_path):
    """Rank 1 imports torch only once rank 0 has used it, so the import must not wait for a peer."""
    (tmp_path / "temporary").mkdir()
    write(
        tmp_path,
        """
        import importlib.util, json, logging, signal, tempfile, warnings
        seen = {"loaded": [name for name in ("torch", "numpy") if name in sys.modules]}
        os.environ.update(OMP_NUM_THREADS="2", TORCH_LOGS="+dynamo", TORCH_DISTRIBUTED_DEBUG="INFO")
        os.environ.update(TORCH_SHOW_CPP_STACKTRACES="1", TORCH_DISABLE_ADDR2LINE="1", TMPDIR="temporary")
        signal.signal(signal.SIGINT, print)
        warnings.simplefilter("error")
        assert importlib.util.find_spec("torch")
        while rank == 1 and not os.path.exists(f"{sys.argv[1]}-imported"):
            time.sleep(0.01)
        import torch.distributed as dist, torch
        open(f"{sys.argv[1]}-imported", "w").close()
        seen["threads"] = torch.get_num_threads()
        seen["logs"] = logging.getLogger("torch._dynamo").level
        seen["debug"] = dist.get_debug_level().name
        try:
            torch.ones(2) @ torch.ones(3)
        except RuntimeError as error:
            seen["stack traces"] = "Exception raised from" in str(error)
        seen["temporary"] = os.path.basename(tempfile.gettempdir())
        seen["handler"] = signal.getsignal(signal.SIGINT) is print
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        seen["total"] = total.item()
        with open(f"{sys.argv[1]}-{rank}.json", "w") as file:
            json.dump(seen, file)
        dist.destroy_process_group()
        """,
        head=WITHOUT_TORCH,
    )
    env = {"OMP_NUM_THREADS": None}
    with started(tmp_path, *TWO, "job.py", "theirs", launcher=TORCHRUN, env=env) as torchrun:
        ours = launch(tmp_path, *TWO, "job.py", "ours", env=env)
        theirs = finish(torchrun)
    assert (ours.returncode, theirs.returncode) == (0, 0), ours.stderr + theirs.stderr
    for rank in range(2):
        ours, theirs = (json.loads((tmp_path / f"{who}-{rank}.json").read_text()) for who in ("ours", "theirs"))
        assert ours == theirs
        assert (ours["loaded"], ours["logs"], ours["debug"], ours["stack traces"]) == ([], 10, "INFO", True)
        assert ours["threads"] == 2 or psutil.cpu_count(logical=False) == 1  # MKL uses no more than the real cores


def test_faults_are_reported_however_and_whether_a_rank_imports_torch(tmp_path):
    write(
        tmp_path,
        """
        import threading
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        assert "torch" not in sys.modules
        if attempt == 0:
            os.environ["TORCH_LOGS"] = "no such log" if rank == 0 else ""
            time.sleep(600 * rank)
        if attempt == 1 and rank == 1:
            sys.exit(0)
        if attempt == 2:
            thread = threading.Thread(target=__import__, args=("torch",))
            thread.start()
            if rank == 0:
                thread.join()
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(1 + rank))
        """,
        head=WITHOUT_TORCH,
    )
    job = launch(tmp_path, *TWO, "--max-restarts", "2", "job.py")
    reports = job.stderr.split("nbdist: starting again")
    expected = ("rank 0 raised ValueError", "init_process_group() for rank 1, which has finished", "disagree")
    assert [text for text, report in zip(expected, reports, strict=True) if text not in report] == [], job.stderr


def test_a_kept_job_that_fails_before_its_group_exists_runs_cells(tmp_path):
    name = f"early-{os.getpid()}"
    write(
        tmp_path,
        """
        early = rank + 10
        if rank == 0:
            import torch
            open("imported", "w").close()
            time.sleep(600)
        while not os.path.exists("imported"):
            time.sleep(0.01)
        raise ValueError("before torch")
        """,
        head=WITHOUT_TORCH,
    )
    try:
        job = launch(tmp_path, *TWO, "--keep", name, "job.py")
        assert "rank 1 raised ValueError: before torch" in job.stderr
        session = nbdist.attach(name, quiet=True)
        session.run("dist.all_reduce(total := torch.tensor(early, device=device)); assert total == 21")
        session.detach()
    finally:
        main(["stop", name])


def test_a_patch_that_cannot_be_installed_is_told_of_with_its_promise(tmp_path, capsys):
    env = without_name(tmp_path, "distributed.ProcessGroup.get_group_store", "_C._collect_all")
    write(tmp_path, "dist.init_process_group('gloo'); dist.barrier()")
    job = launch(tmp_path, *TWO, "job.py", env=env)
    with nbdist.start(2, env=env):
        notebook = capsys.readouterr().out
    assert job.returncode == 0, job.stderr
    for said in (job.stderr, notebook):
        assert said.count("A group's store may lose its keys") == 1 and "get_group_store" in said
        assert said.count("Hangs and mismatched operations are neither explained nor ended") == 1


def test_a_pool_names_the_variables_that_a_script_sets_too_late(tmp_path, capsys):
    code = """
        os.environ.update(OMP_NUM_THREADS="7", CUDA_VISIBLE_DEVICES="3", MASTER_PORT="1234")
        import torch
        os.environ["AFTERWARDS"] = "1"
        """
    write(tmp_path, code, head=WITHOUT_TORCH)
    write(tmp_path, "os.environ['AFTERWARDS'] = '1'", "in_order.py")
    with nbdist.start(1, env={"CUDA_VISIBLE_DEVICES": ""}) as session:
        session.run_script(tmp_path / "in_order.py")
        assert "The script sets" not in capsys.readouterr().out
        session.run_script(tmp_path / "job.py")
        assert "sets CUDA_VISIBLE_DEVICES, OMP_NUM_THREADS, but" in capsys.readouterr().out


CHANGES = {
    "gc.isenabled()": "gc.disable()",
    "gc.get_threshold()": "gc.set_threshold(5, 5, 5)",
    "sys.getrecursionlimit()": "sys.setrecursionlimit(12345)",
    "sys.getswitchinterval()": "sys.setswitchinterval(0.5)",
    "sys.getprofile()": "sys.setprofile(lambda *_: None)",
    "getattr(sys, 'tracebacklimit', None)": "sys.tracebacklimit = 0",
    "id(threading.excepthook)": "threading.excepthook = repr",
    "id(builtins.print)": "builtins.print = repr",
    "id(sys.stdout)": "sys.stdout = open(os.devnull, 'w')",
    "os.fstat(2).st_ino": "os.dup2(os.open(os.devnull, os.O_WRONLY), 2)",
    "warnings.filters[0][0]": "warnings.simplefilter('always')",
    "socket.getdefaulttimeout()": "socket.setdefaulttimeout(99)",
    "multiprocessing.get_start_method(True)": "multiprocessing.set_start_method('forkserver', force=True)",
    "getrlimit(RLIMIT_NOFILE)": "setrlimit(RLIMIT_NOFILE, (999, getrlimit(RLIMIT_NOFILE)[1]))",
    "os.umask(mask := os.umask(0)) + mask": "os.umask(0o707)",
    "time.tzname": "os.environ['TZ'] = 'ABC-3'; time.tzset()",
    "tempfile.tempdir": "tempfile.tempdir = '.'",
    "tracemalloc.is_tracing()": "tracemalloc.start()",
    "bool(signal.getitimer(signal.ITIMER_REAL)[0])": "signal.alarm(999)",
    "signal.pthread_sigmask(signal.SIG_BLOCK, ())": "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])",
    "decimal.getcontext().prec": "decimal.getcontext().prec = 3",
    "numpy.geterr()": "numpy.seterr(all='raise')",
    "str(numpy.ones(1) / 3)": "numpy.set_printoptions(precision=1)",
    "str(torch.ones(1) / 3)": "torch.set_printoptions(precision=1)",
    "torch.is_autocast_enabled('cpu')": "torch.autocast('cpu').__enter__()",
    "torch.backends.mkldnn.enabled": "torch.backends.mkldnn.enabled = False",
    "torch.backends.cuda.matmul.allow_tf32": "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.backends.cuda.flash_sdp_enabled()": "torch.backends.cuda.enable_flash_sdp(False)",
    "(torch.tensor(1e-39) * 1).item()": "torch.set_flush_denormal(True)",
}


@pytest.mark.parametrize("ending", ["", "raise ValueError"], ids=["succeeds", "fails"])
def test_the_interpreter_s_state_that_a_script_changes_ends_with_it(tmp_path, pool, ending):
    modules = (
        "import builtins, decimal, gc, multiprocessing, numpy, os, signal, socket, sys, tempfile\n"
        "import threading, time, tracemalloc, warnings\n"
        "from resource import RLIMIT_NOFILE, getrlimit, setrlimit\n"
    )
    state = "{" + ", ".join(f"{read!r}: repr({read})" for read in CHANGES) + "}"
    write(tmp_path, "\n".join([modules, *CHANGES.values(), f"during = {state}", ending]))
    session = pool(1)
    session.run(f"{modules}gc.set_threshold(999, 9, 9); decimal.getcontext().prec = 20; before = {state}")
    if ending:
        with pytest.raises(nbdist.RankError, match="ValueError"):
            session.run_script(tmp_path / "job.py")
    else:
        session.run_script(tmp_path / "job.py")
    session.run(f"after = {state}")
    before, during, after = (session.pull(name, 0) for name in ("before", "during", "after"))
    assert [read for read in CHANGES if during[read] == before[read]] == []
    assert after == before
