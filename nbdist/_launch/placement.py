"""Which rank runs where, on what device and with what environment. Pure."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from nbdist._errors import OptionError
from nbdist._launch.options import Options
from nbdist._protocol.hosts import Gpu, HostFacts, Interface, RankPlan, Services
from nbdist._protocol.nodes import BatchNode
from nbdist._protocol.requests import NCCL_AND_GLOO

DEFAULT_CPU_RANKS = 2

_MEGABYTE = 1 << 20
_SUPERVISOR_BYTES = 250 * _MEGABYTE
_FORKED_RANK_BYTES = 30 * _MEGABYTE
_SPAWNED_RANK_BYTES = 200 * _MEGABYTE
_BUSY_GPU_BYTES = 1024 * _MEGABYTE

_WATCHDOG = {
    # torch's NCCL watchdog would kill a rank whose peer sits in a debugger, and forbid healing's abort.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",  # this turns the error handling back on
    # After a device-side assert it would end the rank by SIGABRT, before the assert could be reported.
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # After a network error it would sleep for a minute for each operation, holding a lock that an abort needs.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    # With blocking waits torch starts no watchdog, whose thread tells the guard what has completed.
    "TORCH_NCCL_BLOCKING_WAIT": "0",
}
# NCCL refuses two ranks on one GPU only if it takes them for one host. Between hosts, only sockets are sure to work.
_AS_SEPARATE_HOSTS = {"NCCL_NET": "Socket", "NCCL_MNNVL_ENABLE": "0"}


@dataclass(frozen=True)
class Device:
    token: str
    """Its name in CUDA_VISIBLE_DEVICES."""
    gpu: Gpu

    @property
    def is_mig(self) -> bool:
        return self.token.startswith("MIG-")

    @property
    def identity(self) -> str:
        """An id that stays the same if the device's machine is listed under several names."""
        return self.token if self.is_mig else self.gpu.uuid


@dataclass(frozen=True)
class Share:
    """One host's part of the pool."""

    facts: HostFacts
    count: int
    devices: tuple[Device, ...]
    """The GPUs that its ranks take in turn."""

    @property
    def has_mig(self) -> bool:
        return any(device.is_mig for device in self.devices)


@dataclass(frozen=True)
class Placement:
    shares: tuple[Share, ...]
    backend: str
    notes: tuple[str, ...]
    nccl_over_sockets: bool = False
    """Each rank poses as a host of its own, as ranks that share a GPU must. The start tests whether that works."""

    def after_trial(self, problem: str) -> Placement:
        if problem:
            note = f"NCCL failed its test on ranks that share a GPU ({problem}): gloo serves in its place."
            return Placement(self.shares, "gloo", (note, *self.notes))
        note = "The ranks share GPUs, so NCCL connects them through sockets, far more slowly than with a GPU each."
        return replace(self, notes=(note, *self.notes))

    @property
    def hosts(self) -> tuple[int, ...]:
        """The host number of each rank. Ranks are numbered here and nowhere else."""
        return tuple(number for number, share in enumerate(self.shares) for _ in range(share.count))

    def ranks_on(self, machine: str) -> int:
        """A machine can be listed as several hosts."""
        return sum(share.count for share in self.shares if share.facts.hostname == machine)


def visibility_variable(facts: HostFacts, environment: Mapping[str, str]) -> str:
    """ROCm reads either, and prefers its own."""
    own = facts.torch_has_rocm and environment.get("HIP_VISIBLE_DEVICES")
    return "HIP_VISIBLE_DEVICES" if own else "CUDA_VISIBLE_DEVICES"


def visible_devices(facts: HostFacts, environment: Mapping[str, str]) -> list[Device]:
    """As CUDA reads the variable: the list ends at the first entry that names no device."""
    gpus = facts.gpus if facts.torch_has_cuda else ()
    setting = environment.get(visibility_variable(facts, environment))
    if setting is None:
        return [Device(token, gpu) for gpu in gpus for token in gpu.mig_uuids or (str(gpu.index),)]
    devices: list[Device] = []
    for token in map(str.strip, setting.split(",")):
        named = [gpu for gpu in gpus if token and _names(token, gpu)]
        if len(named) != 1:
            break
        if any(device.token == token for device in devices):
            return []
        devices.append(Device(token, named[0]))
    return devices


def _names(token: str, gpu: Gpu) -> bool:
    if token.isdecimal():
        return int(token) == gpu.index
    if token.startswith("MIG-"):
        return token.startswith(f"MIG-{gpu.uuid}/") or any(uuid.startswith(token) for uuid in gpu.mig_uuids)
    return token.startswith("GPU-") and gpu.uuid.startswith(token)


def place(options: Options, hosts: Sequence[tuple[HostFacts, int | None]]) -> Placement:
    """`hosts` gives each host with the number of ranks that was asked for there, if any."""
    shares: list[Share] = []
    taken: set[str] = set()
    for number, (facts, count) in enumerate(hosts):
        task = _wrapped_task(options, number)
        shares.append(_share_of_task(task, facts) if task else _share(options, facts, count, taken))
        taken.update(device.identity for device in shares[-1].devices)
    layout = Placement(tuple(shares), "", ())
    machines = {share.facts.hostname: share.facts for share in shares}
    for name, facts in machines.items():
        _check_memory(options, facts, layout.ranks_on(name))
    backend, notes, over_sockets = _choose_backend((options.backend or "").lower(), shares)
    for name, facts in machines.items():
        if facts.gpus and not facts.torch_has_cuda:
            notes.append(f"{name} has GPUs, but its torch was built without CUDA.")
        if facts.torch_has_xpu:
            notes.append(f"nbdist does not place ranks on Intel GPUs: on {name}, `device` is the CPU.")
        if layout.ranks_on(name) > 4 * facts.cpus:
            notes.append(f"{layout.ranks_on(name)} ranks share {facts.cpus} cores on {name}: expect them to be slow.")
    return Placement(layout.shares, backend, tuple(notes), over_sockets)


def _choose_backend(asked: str, shares: Sequence[Share]) -> tuple[str, list[str], bool]:
    """Return the backend, any notes for the user, and whether NCCL must go through sockets."""
    ranks = sum(share.count for share in shares)
    taken = {device.identity for share in shares for device in share.devices}
    obstacle = ""
    if without := [share.facts.hostname for share in shares if not share.devices]:
        obstacle = f"there is no GPU on {without[0]}" if taken else "there is no GPU"
    elif ranks > len(taken):
        obstacle = "there are more ranks than GPUs, so they share them"
    elif ranks > 1 and any(share.has_mig for share in shares):
        obstacle = "MIG instances cannot reach each other"
    if asked and "nccl" not in asked:
        return asked, [], False
    if not obstacle or (asked and not without):
        usual = set(asked.split(",")) <= {"", "nccl", *NCCL_AND_GLOO.split(",")}
        return NCCL_AND_GLOO if usual else asked, [], bool(obstacle)
    note = f"{obstacle[0].upper()}{obstacle[1:]}: gloo serves in place of NCCL."
    note += "" if without else " With --backend nccl, NCCL is tried through sockets."
    return "gloo", [note] if asked or taken else [], False


def _share(options: Options, facts: HostFacts, count: int | None, taken: Collection[str]) -> Share:
    visible = visible_devices(facts, {**facts.environment, **options.env})
    count = count or (options.script_layout.per_host if options.script_layout else None)
    if options.gpu_ids is not None:
        if unknown := [index for index in options.gpu_ids if not 0 <= index < len(visible)]:
            known = f"the visible GPUs are numbered 0 to {len(visible) - 1}" if visible else "no GPU is visible"
            raise OptionError(f"there is no GPU {unknown[0]} on {facts.hostname}: {known}. Change -g, or leave it out")
        count = count or len(options.gpu_ids)
        devices = [visible[index] for index in dict.fromkeys(options.gpu_ids)][:count]
    else:
        count = count or len(visible) or DEFAULT_CPU_RANKS
        free_first = sorted(visible, key=lambda device: (device.identity in taken, _busy_bytes(device.gpu)))[:count]
        devices = [device for device in visible if device in free_first]
        if _shows_all_gpus(options):
            devices = visible[:count]
    return Share(facts, count, tuple(devices))


def _wrapped_task(options: Options, host: int) -> BatchNode | None:
    """Return the host's task, if it is a single rank of `nbdist wrap`."""
    if options.batch_nodes and options.batch_nodes[host].local_rank is not None:
        return options.batch_nodes[host]
    return None


def _share_of_task(task: BatchNode, facts: HostFacts) -> Share:
    """Its GPU is that of its local rank, or the only one that its launcher lets it see."""
    visible = visible_devices(facts, facts.environment)
    devices = (visible[(task.local_rank or 0) % len(visible)],) if visible else ()
    return Share(facts, 1, devices)


def _shows_all_gpus(options: Options) -> bool:
    """A script takes `cuda:LOCAL_RANK` among all that are visible, and may use the others too."""
    layout = options.script_layout
    return bool(layout and not layout.virtual_local_rank and options.gpu_ids is None)


def _check_memory(options: Options, facts: HostFacts, count: int) -> None:
    shares_torch = uses_fork(options, facts) and not options.script_layout
    each = _FORKED_RANK_BYTES if shares_torch else _SPAWNED_RANK_BYTES
    room = max(0, facts.memory_available - _SUPERVISOR_BYTES) // each
    if count > room:
        raise OptionError(
            f"{count} ranks do not fit in the {facts.memory_available >> 20:,} MB of memory that is free on "
            f"{facts.hostname}: start at most {room}"
        )


def _busy_bytes(gpu: Gpu) -> int:
    """An idle GPU shows some memory in use too."""
    return gpu.memory_used if gpu.pids or gpu.memory_used > _BUSY_GPU_BYTES else 0


def uses_fork(options: Options, facts: HostFacts) -> bool:
    return options.start_method == "fork" if options.start_method else facts.can_fork


def host_environment(
    options: Options, placement: Placement, share: Share, interface: Interface, others: Sequence[Interface] = ()
) -> dict[str, str]:
    """What must be set before torch is imported. The user's own settings win. NCCL may use the `others` too."""
    inherited = share.facts.environment
    defaults = {"OMP_NUM_THREADS": str(max(1, share.facts.cpus // max(1, placement.ranks_on(share.facts.hostname))))}
    defaults |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"), interface.name)
    # Without the sign, eth1 would match eth10 too.
    defaults["NCCL_SOCKET_IFNAME"] = "=" + ",".join(each.name for each in (interface, *others))
    if "CUDA_VISIBLE_DEVICES" not in {**inherited, **options.env}:
        defaults["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # NVML's order, and nvidia-smi's
    if not share.devices and "xccl" not in placement.backend:
        defaults["ACCELERATE_USE_CPU"] = "true"  # without it, accelerate silently sees one process
    if share.devices and share.count > (1 if share.has_mig else len(share.devices)):
        defaults["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # without it, DDP is given LOCAL_RANK as its device
    if options.script_layout:  # as torchrun, since the number of threads changes the order of sums
        defaults = {name: value for name, value in defaults.items() if name.endswith("_SOCKET_IFNAME")}
        defaults |= {"OMP_NUM_THREADS": "1"} if share.count > 1 else {}
    return {
        **defaults,
        **{name: inherited[name] for name in defaults if name in inherited},
        **_WATCHDOG,
        **options.env,
    }


def rank_plans(options: Options, placement: Placement, services: Services, run_id: str) -> list[RankPlan]:
    hosts = placement.hosts
    plans = list[RankPlan]()
    is_virtual = bool(options.script_layout and options.script_layout.virtual_local_rank)
    heals = options.script_layout is None or options.keep is not None
    for number, share in enumerate(placement.shares):
        for local_rank in range(share.count):
            rank = len(plans)
            numbers = {"RANK": rank, "ROLE_RANK": rank, "LOCAL_RANK": local_rank, "GROUP_RANK": number}
            numbers |= {"WORLD_SIZE": len(hosts), "ROLE_WORLD_SIZE": len(hosts), "LOCAL_WORLD_SIZE": share.count}
            numbers |= {"GROUP_WORLD_SIZE": len(placement.shares), "MASTER_PORT": services.ports["store"]}
            numbers |= {"TORCHELASTIC_RESTART_COUNT": 0, "TORCHELASTIC_MAX_RESTARTS": 0}
            numbers |= {"LOCAL_RANK": 0} if is_virtual else {}
            if options.slurm:  # what scripts written for one task per rank read
                numbers |= {"SLURM_PROCID": rank, "SLURM_LOCALID": local_rank, "SLURM_NODEID": number}
                numbers |= {
                    "SLURM_NTASKS": len(hosts),
                    "SLURM_NPROCS": len(hosts),
                    "SLURM_NNODES": len(placement.shares),
                }
            environment = {name: str(value) for name, value in numbers.items()}
            environment |= {"ROLE_NAME": "default", "TORCHELASTIC_RUN_ID": run_id}
            task = _wrapped_task(options, number)
            if task:  # frameworks tell from the launcher's own variables what has started them
                environment = {**task.variables, "MASTER_PORT": environment["MASTER_PORT"]}
            environment["MASTER_ADDR"] = services.address
            environment["TORCHELASTIC_USE_AGENT_STORE"] = "True"
            if placement.nccl_over_sockets:
                environment |= {name: options.env.get(name, value) for name, value in _AS_SEPARATE_HOSTS.items()}
                environment["NCCL_HOSTID"] = f"nbdist-{run_id}-{rank}"
            device = "cpu"
            uuid = ""
            if share.devices:
                own = share.devices[local_rank % len(share.devices)]
                seen = [own] if share.has_mig or is_virtual else share.devices  # CUDA shows one MIG instance
                if share.has_mig or not _shows_all_gpus(options):
                    environment["CUDA_VISIBLE_DEVICES"] = ",".join(device.token for device in seen)
                    if share.facts.torch_has_rocm:
                        environment["HIP_VISIBLE_DEVICES"] = environment["CUDA_VISIBLE_DEVICES"]
                elif task:
                    seen = visible_devices(share.facts, share.facts.environment)
                device = f"cuda:{seen.index(own)}"
                uuid = own.gpu.uuid
            plan = RankPlan(rank, local_rank, hosts, device, placement.backend, environment, options.guard, uuid, heals)
            plans.append(plan)
    return plans


def as_neighbours(plans: list[RankPlan], options: Options, folders: Sequence[str]) -> list[RankPlan]:
    """Make one host of the tasks of `nbdist wrap` that see the same files, although each has its own supervisor.

    They use the temporary folder of the first, among the `folders` by host, and so can compare in shared memory.
    """
    if not _wrapped_task(options, 0):
        return plans
    machines = [(task.network, task.files) for task in options.batch_nodes]
    numbers = {machine: number for number, machine in enumerate(dict.fromkeys(machines))}
    hosts = tuple(numbers[machine] for machine in machines)
    joined = []
    for plan, host in zip(plans, hosts, strict=True):
        first = hosts.index(host)
        scratch = "" if plan.rank == first else folders[first]
        joined.append(replace(plan, hosts=hosts, local_rank=hosts[: plan.rank].count(host), scratch=scratch))
    return joined
