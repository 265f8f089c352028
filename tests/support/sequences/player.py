"""Does what a plan says, and checks the user's state after each action."""

import contextlib
import shutil
import time

import psutil

import nbdist
from support import PATIENCE, is_running, wait_until
from support.sequences import oracle
from support.sequences.clients import NotebookClient, Refused, SessionClient
from support.sequences.gates import Gate
from support.sequences.oracle import Finding
from support.sequences.reference import STATE
from support.sequences.workloads import WORKLOADS

_EVALUATIONS = {
    "held out": """
model.eval()
with torch.no_grad():
    score = loss_of(model, held_out)
dist.all_reduce(score)
model.train();""",
    "backward": "model.eval()\nloss_of(model.module, held_out).backward()",
    "loader": "model.eval()\nscores = [loss_of(model.module, jitter(batch)).item() for (batch,) in loader]",
    "draws": "model.eval()\nscore = loss_of(model.module, jitter(torch.randn(4, 6))).item()",
}
# The time-out ends a pool whose test was killed.
_POOL_OPTIONS = "--keep-timeout 900 --env CUDA_VISIBLE_DEVICES= --env OMP_NUM_THREADS=1"
SECONDS_TO_FINISH_A_SAVE = PATIENCE / 10


class Player:
    def __init__(self, stage, plan):
        self.transcript = []
        self.cuts = set()
        """The steps at which the user was told that the loader's position is lost."""
        self.comparisons = 0
        self._stage = stage
        self._plan = plan
        self._workload = WORKLOADS[plan.workload]
        self._pool_name = stage.pool_name(self._workload.ranks)
        self._notebook = NotebookClient(stage, self.transcript)
        self._second = SessionClient(self._pool_name, self.transcript)
        self._client = self._notebook
        self._gate = Gate(stage.folder / "gates", self._workload.ranks)
        self._saves = stage.folder / f"saves-{plan.seed}"
        self._snapshots = stage.folder / f"snapshots-{plan.seed}"

        self._phase = "idle"
        self._states = None
        """Of each rank, when they were last seen."""
        self._paused_states = None
        """As the pause found them, before any evaluation."""
        self._first_step_of_cell = 0
        self._step_to_be_saved = None
        """The folder must hold this step, or a later one."""
        self._files_checked = None
        self._step_of_partial_save = None
        """Of the newest save, if that holds only some names. A bare %dist_restore would load only those."""
        self._dead_rank = None
        self._seen_to_differ = set()

        options = f"--save-every {plan.save_every}" + (f" --watch {plan.watch}" if plan.watch else "")
        self._init_cell = f"%dist_init -n {self._workload.ranks} --keep {self._pool_name} {_POOL_OPTIONS}"
        self._build_cell = f"%%distributed\n{self._workload.build}"
        self._restore_cell = f"%dist_restore --from {self._saves.name} --missing-ok"
        self._save_cell = f"%dist_save {' '.join(self._workload.names)} --to {self._saves.name}"
        self._train_cell = f"%%distributed --background {options}\n{self._workload.train}"

    def play(self, action):
        self._client = self._second if action.by_second_client else self._notebook
        getattr(self, action.name)(*action.arguments)
        self._check_the_folder()

    def tidy(self):
        self._second.leave()
        self._gate.set_enough(False)
        self._gate.open()
        for folder in (self._saves, self._snapshots):
            shutil.rmtree(folder, ignore_errors=True)

    # The notebook, from its top

    def first_day(self, steps, place):
        self._stage.notebook.run("%load_ext nbdist")
        self._notebook.do(f"{self._init_cell} --allow-rerun")  # the pool holds what the last sequence has left
        self._notebook.do("%dist_reset")
        self._run_the_notebook(steps, place)

    def next_day(self, steps, place):
        """The pool ends, whatever it is doing, and the unchanged notebook runs on a new one."""
        self._second.leave()
        self._notebook.do("%dist_shutdown" if self._plan.new_processes else "%dist_interrupt\n%dist_reset")
        self._gate.open()
        self._phase = "idle"
        self._new_kernel()
        self._notebook.do(self._init_cell)
        self._run_the_notebook(steps, place)

    def run_all(self, times):
        """After a restart of the kernel. It must stop before it has changed anything, and say how to go on."""
        self._new_kernel()
        for _ in range(times):
            self._run_all_until_it_stops()
        if self._phase == "running":
            self.train(1, "forward")
        elif self._phase != "broken":
            self._check_unchanged()

    def run_all_anyway(self, steps, place):
        """It stops only once. The second time, the notebook goes on from its last save."""
        self.run_all(1)
        self._notebook.do(self._init_cell)
        self._run_the_notebook(steps, place)

    def _run_all_until_it_stops(self):
        try:
            for cell in (self._init_cell, self._build_cell):
                self._notebook.do(cell)
        except Refused as refusal:
            if "%dist_" not in str(refusal):
                raise Finding("Run All stopped without saying how to go on") from None
        else:
            raise Finding("Run All built a new model in place of the trained one")

    def _run_the_notebook(self, steps, place):
        self._notebook.do(self._build_cell)
        self._check_restored(self._notebook.do(self._restore_cell))
        self._save_all(self._notebook)
        self.train(steps, place)

    def _new_kernel(self):
        self.transcript.append("The kernel is restarted.")
        if self._plan.new_processes:
            if self._phase == "running":
                waiting = self._stage.notebook.submit("print('waiting', flush=True)\n%dist_wait")
                self._stage.notebook.until(lambda: "waiting" in waiting.text)
            self._stage.restart_kernel()
        else:
            self._stage.import_nbdist_anew()
        self._stage.notebook.run("%load_ext nbdist")

    # Training

    def train(self, steps, place):
        self._gate.move_to(self._step + steps, place)
        if self._phase == "idle":
            self._first_step_of_cell = self._step
            self._notebook.do(self._train_cell)
        self._await_the_gate()

    def finish(self):
        self.train(2, "forward")
        self._gate.set_enough(True)
        self._gate.open()
        self._notebook.do("%dist_wait")
        self._gate.set_enough(False)
        self._phase = "idle"
        self._observe()
        self._compare("rest")
        self._note_what_differs()
        self._count_periodic_saves(self._step)

    def stop(self):
        self._client.do("%dist_interrupt", lambda session: session.interrupt())
        self._gate.open()
        self._collect_the_end_of_the_cell()
        self._phase = "stopped"
        self._observe()

    def _await_the_gate(self):
        deadline = time.monotonic() + PATIENCE
        while not (states := self._gate.states()):
            if time.monotonic() > deadline:
                if ": dead" in self._notebook.do("%dist_stacks"):
                    self._gate.open()  # the others then meet the death, and the report gives its cause
                    self._collect_the_end_of_the_cell()
                raise Finding(f"the training never came to step {self._gate.step}")
            time.sleep(0.003)
        self._phase = "running"
        self._states = states
        self._compare(self._gate.place)
        self._count_periodic_saves(self._step)

    def _collect_the_end_of_the_cell(self):
        with contextlib.suppress(Refused):
            self._notebook.do("%dist_wait")

    # Looks

    def peek(self, expression):
        """One that would change the run may be refused."""
        try:
            self._client.do(f"%dist_peek {expression}", lambda session: session.peek(expression))
        except Refused:
            if expression == "step":
                raise
        self._check_after_a_look()

    def pull(self, name):
        expression = name if self._client is self._second else f"len(repr({name}))"  # the kernel is spared torch
        with self._between_two_steps():
            self._client.do(f"%dist_pull pulled={expression}", lambda session: session.pull(expression))
        self._check_after_a_look()

    def diff(self, name):
        with self._between_two_steps():
            self._client.do(f"%dist_diff {name}", lambda session: session.diff(name))
        self._check_after_a_look()

    def view(self, name):
        self._client.do(f"%dist_{name}", lambda session: getattr(session, name)())
        self._check_after_a_look()

    def pause(self):
        with self._between_two_steps():
            self._client.do("%dist_pause", lambda session: session.pause())
        self._phase = "paused"
        self._observe()
        self._compare("rest", "turn")
        self._paused_states = self._states
        self._count_periodic_saves(self._step - 1)

    def evaluate(self, kind):
        """Until the cell is resumed, its variables may show the evaluation's mode and random state."""
        code = _EVALUATIONS[kind]
        self._client.do(f"%%distributed\n{code}", lambda session: session.run(code))
        self._observe()

    def resume(self):
        self._client.do("%dist_resume", lambda session: session.resume())
        self._await_the_gate()

    def _between_two_steps(self):
        return self._gate.step_by_step() if self._phase == "running" else contextlib.nullcontext()

    def _check_after_a_look(self):
        if self._phase == "running":
            self._await_the_gate()  # any harm shows at the next gate
        else:
            self._check_unchanged()

    # Saves

    def save(self, what):
        if what == "all":
            self._save_all(self._client)
        else:
            names = ["model", "step"] if what == "snapshot" else ["step"]
            folder = self._snapshots if what == "snapshot" else self._saves
            self._save(self._client, names, folder)
            self._step_of_partial_save = self._step
        self._check_unchanged()

    def restore(self, how):
        """Into the objects that are there."""
        if how == "bare" and self._step_of_partial_save is None:
            message = self._client.do("%dist_restore", lambda session: session.restore())
        else:
            message = self._client.do(self._restore_cell, lambda session: session.restore(source=self._saves))
        self._check_restored(message)

    def rebuild(self, then):
        """Run the cell that builds, and restore. A user who forgets to restore first runs the cell that saves."""
        self._notebook.do(self._build_cell)
        if then == "save first":
            with contextlib.suppress(Refused):
                self._notebook.do(self._save_cell)
            self._check_the_folder()
        self.restore("bare" if then == "restore" else "folder")

    def _save_all(self, client):
        self._save(client, self._workload.names, self._saves)
        self._step_to_be_saved = self._step
        self._step_of_partial_save = None

    def _save(self, client, names, folder):
        client.do(f"%dist_save {' '.join(names)} --to {folder.name}", lambda session: session.save(*names, to=folder))

    def _count_periodic_saves(self, steps_done):
        steps_of_cell = steps_done - self._first_step_of_cell
        due = steps_done - steps_of_cell % self._plan.save_every
        if due > max(self._step_to_be_saved, self._first_step_of_cell):
            self._step_to_be_saved = due
            if due > (self._step_of_partial_save or 0):
                self._step_of_partial_save = None

    def _check_restored(self, message):
        """The state is that of a moment of the undisturbed run. Only in mid-epoch may something be lost."""
        self._phase = "idle"
        self._observe()
        if self._step < (self._step_to_be_saved or 0):
            raise Finding(f"step {self._step} was restored, although step {self._step_to_be_saved} had been saved")
        place = self._compare("rest", "turn")
        self._note_what_differs()
        if place == "rest" and oracle.is_told("loader's position", message):
            raise Finding("the restore said that a position was lost, although the save is from an epoch's end")
        if place == "turn" and self._step not in self.cuts:
            if not oracle.is_told("loader's position", message):
                raise Finding("a save from mid-epoch was restored without a word on `loader`")
            self.cuts.add(self._step)

    def _check_the_folder(self):
        """Another pool must get the last saved step from it, bit for bit. A periodic save may still be ending."""
        deadline = time.monotonic() + SECONDS_TO_FINISH_A_SAVE
        while problem := self._problem_of_the_folder():
            if time.monotonic() > deadline:
                raise Finding(problem)
            time.sleep(0.05)

    def _problem_of_the_folder(self):
        try:
            files = (self._step_to_be_saved, sorted(self._saves.rglob("*")))
            if files == self._files_checked:
                return None
            saved = self._stage.reference.saved_states(self._workload, self._saves)
        except (FileNotFoundError, nbdist.OptionError, nbdist.DistributedError) as error:
            return f"the folder's save cannot be restored: {error}"
        step = saved[0]["step"]
        if step < self._step_to_be_saved:
            return f"the folder's save is of step {step}, although step {self._step_to_be_saved} had been saved"
        place, differences = self._closest(saved, ("rest", "turn"))
        if differences:
            return f"the folder's save differs from the undisturbed run at step {step}, {place}: {differences}"
        self._files_checked = files
        return None

    # Deaths

    def kill(self, rank):
        process = psutil.Process(self._stage.evaluate(f"nbdist.current().status()[{rank}].pid"))
        self.transcript.append(f"Rank {rank} is killed.")
        process.kill()
        wait_until(lambda: not is_running(process))
        self._gate.open()
        row = f"nbdist.current().status()[{rank}]"
        wait_until(lambda: self._stage.evaluate(f"(row := {row}).state == 'dead' or row.pid != {process.pid}"))
        if self._phase == "paused":
            wait_until(lambda: "paused" not in self._stage.evaluate("nbdist.current().activity()"))
        self._collect_the_end_of_the_cell()
        self._dead_rank = rank
        self._phase = "broken"

    def recover(self):
        ranks = [rank for rank in range(self._workload.ranks) if rank != self._dead_rank]
        survivors = {rank: self._stage.evaluate(f"nbdist.current().peek({STATE!r}, {rank})") for rank in ranks}
        before = self._states
        message = self._client.do("%dist_recover", lambda session: session.recover())
        self._phase = "recovered"
        self._observe()
        if wrong := oracle.wrongly_recovered(before, survivors, self._states, message, self._seen_to_differ):
            raise Finding(f"the recovery left wrong values, and did not name them: {wrong}")

    def go_on(self):
        """Without a restore, if the recovery has brought everything back."""
        _, differences = self._closest(self._states, ("rest",))
        if differences:
            self.rebuild("restore")
        else:
            self._phase = "idle"

    # The state

    @property
    def _step(self):
        return self._states[0]["step"]

    def _observe(self):
        self._states = self._stage.evaluate(f"nbdist.current().pull({STATE!r})")

    def _note_what_differs(self):
        """Between two cells. DDP itself overwrites the buffers with another rank's, so they may be copied."""
        self._seen_to_differ = oracle.names_that_differ(self._states) - {"model's buffers"}

    def _check_unchanged(self):
        """In a pause, what an evaluation has changed may also go back to what the run had."""
        before = self._states
        self._observe()
        if self._phase == "paused":
            before = list(map(oracle.put_back, before, self._states, self._paused_states))
        if differences := oracle.differences(self._states, before):
            raise Finding(f"it changed {differences}")

    def _compare(self, *places):
        """Returns the place at which the undisturbed run has this state."""
        place, differences = self._closest(self._states, places)
        if differences:
            raise Finding(f"at step {self._step}, {place}, the undisturbed run has another {differences}")
        self.comparisons += 1
        return place

    def _closest(self, states, places):
        """The place of the undisturbed run, within the step of these states, that is most like them."""
        step = max(state.get("step", 0) for state in states)
        candidates = []
        for place in places:
            if expected := self._stage.reference.states(self._workload, self.cuts, step, place):
                candidates.append((place, oracle.differences(states, expected)))
        return min(candidates, key=lambda candidate: len(candidate[1]), default=(places[0], "moment"))
