"""Which environment variables go to other hosts, and that each is named."""

import pytest

from nbdist._client.sent_variables import describe_at_start, may_leave_this_machine
from nbdist._launch.options import Options


@pytest.mark.parametrize(
    ("name", "value", "cell", "travels"),
    [
        ("RUN", "a b", "%env RUN=a b", True),
        ("RUN", "a", "%env RUN a", True),
        ("LR", "3e-4", "os.environ['LR'] = '3e-4'", True),
        ("DATA", "/far/away", 'os.environ.setdefault("DATA", "/far/away")', True),
        ("NCCL_DEBUG", "INFO", "os.environ.update(NCCL_DEBUG='INFO')", True),
        ("EPOCHS", "30", "os.environ['EPOCHS'] = str(epochs)", True),
        ("TOKENIZERS_PARALLELISM", "false", "import library", True),
        ("OUT", "/", "os.environ['OUT'] = str(folder)", True),
        ("RUN", None, "del os.environ['RUN']", True),
        ("STRIPE", "sk_live_1", "load_dotenv()", False),
        ("DOOR", "4711", "os.environ['DOOR'] = getpass()", False),
        ("DATABASE", "root", "user = 'root'\nos.environ['DATABASE'] = getpass()", False),
        ("BANK", "get", "os.environ['BANK'] = getpass()", False),
        ("GITHUB_PAT", "hush", "%env GITHUB_PAT=hush", False),
        ("MYSQL_PWD", "hush", "%env MYSQL_PWD=hush", False),
        ("HF_TOKEN", "1", "%env HF_TOKEN=1", False),
        ("DATABASE", "pg://me:hush@db", "%env DATABASE=pg://me:hush@db", False),
        ("HOME", "/", "%env HOME=/", False),
    ],
)
def test_a_variable_travels_only_if_its_value_is_known_to_be_no_secret(name, value, cell, travels):
    assert may_leave_this_machine(name, value, [cell]) == travels


def test_the_start_names_what_it_sends_and_shows_no_value(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "hush")
    monkeypatch.setenv("INHERITED", "hush")
    given = {"GIVEN": "hush"}
    over_ssh = describe_at_start(Options(hosts="far.invalid", env=given))
    under_slurm = describe_at_start(Options(slurm=True, env=given))
    assert "GIVEN" in over_ssh and "NCCL_SOCKET_IFNAME" in over_ssh and "INHERITED" not in over_ssh
    assert "GIVEN" in under_slurm and "INHERITED" in under_slurm
    assert "hush" not in over_ssh + under_slurm
    assert describe_at_start(Options(2, env=given)) == ""
