"""OpenSSH and Slurm on the lab's hosts, with their configuration and state in the lab's folder."""

import os
import shutil
import subprocess

from clusters.lab import ADDRESSES, PATH, WORKERS, require_tools
from support import wait_until

GPUS_PER_NODE = 2
SECOND_SSH_PORT = 2022


def start_sshd(lab):
    """Returns the client's configuration file."""
    require_tools("ssh", "sshd", "ssh-keygen")
    folder = lab.folder
    for key in ("host_key", "user_key", "wrong_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    # The hosts' own ssh has no key, and knows no host.
    (folder / "bare_config").write_text(
        "IdentityFile none\nUserKnownHostsFile /dev/null\nGlobalKnownHostsFile /dev/null\n"
    )
    for name in WORKERS:
        passed_on = {**lab.env, "TMPDIR": lab.scratch(name), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        passed_on["XDG_STATE_HOME"] = folder / f"state-{name}"
        (folder / f"sshd-{name}").write_text(
            f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\nPidFile none\nStrictModes no\n"
            f"Port 22\nPort {SECOND_SSH_PORT}\nUsePAM no\nPermitRootLogin yes\nPasswordAuthentication yes\n"
            """ForceCommand printf 'A login script prints this'; eval "$SSH_ORIGINAL_COMMAND"\n"""
            f"SetEnv {' '.join(f'{variable}={value}' for variable, value in passed_on.items())}\n"
        )
        host = lab.hosts[name]
        host.run(f"mount -t tmpfs tmpfs /run; mkdir /run/sshd; mount --bind {folder}/bare_config /etc/ssh/ssh_config")
        host.serve(
            shutil.which("sshd", path=PATH), "-De", "-f", folder / f"sshd-{name}", log=folder / f"sshd-{name}.log"
        )
        wait_until(lambda host=host: "0.0.0.0:22" in host.listening())
    (folder / "known_hosts").write_text(f"* {(folder / 'host_key.pub').read_text()}")
    config = folder / "ssh_config"
    config.write_text(
        f"""
        Host behind-gpu1
            HostName {ADDRESSES["gpu2"]}
            ProxyJump gpu1
        Host wrong-key
            HostName gpu2
            IdentityFile {folder}/wrong_key
        Host stranger
            HostName gpu2
            UserKnownHostsFile /dev/null
        Host no-sshd
            HostName gpu2
            Port 2222
        Host * !wrong-key
            IdentityFile {folder}/user_key
        Host *
            IdentitiesOnly yes
            IdentityAgent none
            UserKnownHostsFile {folder}/known_hosts
            GlobalKnownHostsFile /dev/null
            # nbdist must override these: they would end the link in a short outage, and garble it.
            ServerAliveInterval 1
            ServerAliveCountMax 1
            RequestTTY force
        """
    )
    return config


def start_agent(lab):
    """On the login host, with the user's key. Returns its socket."""
    require_tools("ssh-agent", "ssh-add")
    agent = lab.folder / "agent"
    lab.login.serve("ssh-agent", "-D", "-a", agent, log=lab.folder / "agent.log")
    wait_until(agent.exists)
    lab.login.run(f"ssh-add -q {lab.folder}/user_key", SSH_AUTH_SOCK=str(agent))
    return agent


def start_slurm(lab):
    """Returns the environment for Slurm's commands. The GPUs are device files that only Slurm believes in."""
    require_tools("munged", "mungekey", "slurmctld", "slurmd", "salloc", "srun")
    folder = lab.folder / "slurm"
    folder.mkdir(mode=0o755)
    (folder / "slurm.conf").write_text(
        f"""
        ClusterName=lab
        SlurmctldHost=login({ADDRESSES["login"]})
        SlurmUser=root
        AuthInfo=socket={folder}/munge.socket
        StateSaveLocation={folder}/state
        SlurmdSpoolDir={folder}/spool-%n
        SlurmctldPidFile={folder}/slurmctld.pid
        SlurmdPidFile={folder}/slurmd-%n.pid
        PlugStackConfig=/dev/null
        MailProg=/bin/true
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        SelectType=select/cons_tres
        SelectTypeParameters=CR_Core
        SlurmdParameters=config_overrides
        SchedulerParameters=sched_interval=1,sched_min_interval=0,bf_interval=1
        ReturnToService=2
        GresTypes=gpu
        PartitionName=all Nodes=ALL Default=YES
        """
        + "".join(f"NodeName={name} NodeAddr={ADDRESSES[name]} CPUs=4 Gres=gpu:{GPUS_PER_NODE}\n" for name in WORKERS)
    )
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    env = {"SLURM_CONF": str(folder / "slurm.conf")}
    lab.login.run(f"mungekey --keyfile {folder}/munge.key")
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
    lab.login.serve(*munged, log=folder / "munged.log")
    wait_until((folder / "munge.socket").exists)
    lab.login.serve("slurmctld", "-D", log=folder / "slurmctld.log", **env)
    wait_until(lambda: any(address.endswith(":6817") for address in lab.login.listening()))
    for name in WORKERS:
        lab.hosts[name].serve("slurmd", "-D", "-N", name, log=folder / f"slurmd-{name}.log", **env)
    wait_until(lambda: lab.login.run("sinfo -hN -o %t", **env).split() == ["idle"] * len(WORKERS))
    return env
