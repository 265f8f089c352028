"""A job without --keep can be looked at, and nothing that a visitor does changes or ends it."""

import pytest

import nbdist
from nbdist._cli import main
from nbdist._launch import registry
from support import wait_until
from support.scripts import finish, started, write

JOB = """
dist.init_process_group("gloo")
dist.barrier()

def load_batch(shard):
    print("loading")
    while not os.path.exists("go"):
        time.sleep(0.05)

if rank == 1:
    load_batch(17)
dist.all_reduce(torch.ones(1))
"""


def test_a_running_job_is_looked_at_and_goes_on_unchanged(tmp_path, new_notebook, capsys, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    new_notebook.run(f"%env XDG_STATE_HOME={tmp_path / 'state'}\n%load_ext nbdist")
    write(tmp_path, JOB)
    with started(tmp_path, "--nproc-per-node", "2", "job.py") as process:
        assert process.stdout.readline() == b"loading\n"
        (job,) = registry.running_jobs()
        wait_until(lambda: main(["status"]) == 0 and "in all_reduce #2 for rank 1" in capsys.readouterr().out)
        assert main(["ps"]) == 0 and f"{job.name}: " in capsys.readouterr().out
        assert main(["stop", job.name]) == 2 and "can only be looked at" in capsys.readouterr().err

        assert f"Attached to {job.name}" in new_notebook.run("%dist_attach").text
        for line in ("%dist_interrupt", "%dist_shutdown", "%dist_restart", "%dist_pause", "%%distributed\nrank = 5"):
            assert "can only be looked at" in new_notebook.attempt(line).text, line
        status = new_notebook.run("%dist_status").text
        assert f"It is {job.name}" in status and job.hostname in status
        assert "Look at it with: %dist_peek load_batch" in new_notebook.attempt("load_batch").text
        assert f"Detached from {job.name}" in new_notebook.run("%dist_detach").text

        with nbdist.attach(job.name, quiet=True) as session:
            assert session.peek("shard", 1) == 17
            assert session.peek("sum(torch.ones(n).sum().item() for n in range(shard))", 1) == 136
            for call in ("os._exit(1)", "dist.destroy_process_group()", "[load_batch(n) for n in range(2)]"):
                with pytest.raises(nbdist.DistributedError, match="might change or end the job"):
                    session.peek(call, 1)
            assert session.stacks()[1].frames[-1].function == "load_batch"
            assert len(session.timeline()) == 2
            with pytest.raises(nbdist.OptionError, match="can only be looked at"):
                session.signal("SIGKILL")
            (tmp_path / "go").touch()
            assert session.wait().report.kind == "ok"
            assert finish(process).returncode == 0
    assert registry.names(is_kept=False) == []
