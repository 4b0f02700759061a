"""Where a job starts in its run directory, and whether the run there is its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentic_rl.agents.roles_config import key_of
from agentic_rl.app.branch import Branch, find_branch
from agentic_rl.app.fingerprints import data_key
from agentic_rl.app.resume_rules import (
    REMEDY,
    check_can_start_again,
    check_not_past_end,
    fixed_key_error,
)
from agentic_rl.app.run_dir import check_best_folder, check_no_outputs, last_step
from agentic_rl.app.saved_config import (
    CONFIG_FILE,
    defaults_of_run,
    is_operational,
    moved,
    outdated,
    save_config,
    saved_values,
    todays_defaults,
    with_current_secrets,
    with_references,
)
from agentic_rl.app.watching import watching
from agentic_rl.config.paths import NESTED_KEYS, PATH_KEYS
from agentic_rl.config.schema import Config, marked
from agentic_rl.core.episode import POLICY
from agentic_rl.core.section import Resume
from agentic_rl.data.config import set_specs
from agentic_rl.data.sampler import position_in
from agentic_rl.errors import UserError
from agentic_rl.loop.best import Best
from agentic_rl.loop.checkpoints import Checkpoints, RunState
from agentic_rl.loop.feedback import FEEDBACK_FILE
from agentic_rl.loop.records import Records
from agentic_rl.methods.multi_model import STATE_KEY
from agentic_rl.runtime.log import logger
from agentic_rl.runtime.redaction import without_secrets
from agentic_rl.runtime.run_record import (
    HELD_OUT_SCORE,
    TRAINING_SCORE,
    Change,
    Fingerprint,
    RunRecord,
    Tasks,
    read_record,
    write_record,
)

_FIXED_PARTS = ("weights", "tokenizer", "tasks", "episodes", "lessons")


@dataclass(frozen=True)
class Start:
    done: int  # the steps that the directory already holds
    record: RunRecord
    is_exported: bool = False  # `export/` is that of the last step, so nothing is left to do
    is_changed: bool = False  # the job differs from the run so far
    branch: Branch | None = None  # whose checkpoint is still to be taken over


def find_start(config: Config, inputs: list[Fingerprint]) -> Start:
    """Refuse a directory whose contents this job would overwrite or misread. It writes nothing."""
    run = _Run(config, inputs)
    check_best_folder(config)
    if run.is_empty:
        return _anew(config, inputs, run.new_record())
    if not saved_values(config.run.dir):
        logger.warning(
            f"{config.run.dir / CONFIG_FILE} is missing or damaged, so changed keys go unnoticed"
        )
    changes = run.changes()
    run.check_steps(changes)
    if run.is_exported:
        for change in changes:
            logger.warning(
                f"{change.describe()}, but the run has all its steps, and stays as it is"
            )
        return Start(last_step(config), run.record, is_exported=True, is_changed=bool(changes))
    if not run.state:
        return _anew(config, inputs, run.new_record())
    for change in changes:
        logger.warning(change.describe(run.state.step))
    _warn_of_schedule(config, run.saved.get("run.steps", config.run.steps))
    return Start(run.state.step, run.next_record(run.state, changes), is_changed=bool(changes))


def _anew(config: Config, inputs: list[Fingerprint], record: RunRecord) -> Start:
    if not config.run.start_from:
        return Start(0, record)
    branch = find_branch(config, inputs)
    record.first_step, record.appended = branch.state.step, branch.appended
    return Start(branch.state.step, record, branch=branch)


def _warn_of_schedule(config: Config, before: int) -> None:
    if before != config.run.steps and config.trainer.lr_schedule != "constant":
        logger.warning(
            f"run.steps was {before}; the learning rate now decays over {config.run.steps} steps"
        )


def record_start(config: Config, start: Start) -> None:
    """The saved config tells how the steps were trained, so it stays if none is left to train."""
    if start.is_exported:
        return
    if start.done == config.run.steps and saved_values(config.run.dir):
        write_record(config.run.dir, start.record)
    else:
        write_record(config.run.dir, start.record.model_copy(update={"dir": str(config.run.dir)}))
        save_config(config)
    if branch := start.branch:
        Records(config.run.dir).forget_from(0)
        Best(config.run).set_aside()
        Checkpoints(config.run.dir, config.run.keep_checkpoints).adopt(
            branch.checkpoint, branch.state
        )


def all_steps_done(config: Config) -> str:
    run, limits = config.run, "run.epochs (and any run.steps)" if config.run.epochs else "run.steps"
    return f"{run.dir} has all its {run.steps} steps. Raise {limits} or change run.dir to train."


def catch_up(config: Config, start: Start) -> None:
    """Bring a finished run's report and trackers up to date, unless they would get other keys."""
    if not start.is_changed:
        with watching(config, start.done):
            pass


@dataclass(frozen=True)
class _Difference:
    key: str
    what: str = ""  # of contents; a changed value has `values` instead
    values: tuple[Any, ...] = ()

    def describe(self, step: int | None = None) -> str:
        if not self.values:
            return f"{self.key}: {self.what}" + (f" after step {step}" if step else "")
        before, now = (without_secrets({self.key: value})[self.key] for value in self.values)
        return f"{self.key} was {before}{f' up to step {step}' if step else ''}, and is now {now}"


class _Run:
    """What the run directory holds, beside the job that wants it."""

    def __init__(self, config: Config, inputs: list[Fingerprint]) -> None:
        self._config, self._inputs, self._dir = config, inputs, config.run.dir
        self.state = Checkpoints(self._dir, config.run.keep_checkpoints).latest()
        self.record = read_record(self._dir).as_of(self.state.step if self.state else 0)
        saved = saved_values(self._dir) or self.record.settings
        self.saved = with_current_secrets(saved, config.flat())
        if not self.saved and not self.state:
            check_no_outputs(self._dir)
        self._rows = Records(self._dir).metrics()
        self.last_step = int(max((row["step"] for row in self._rows), default=0))
        self._has_export = (self._dir / "export").exists()

    @property
    def is_empty(self) -> bool:
        """Whether it has nothing to lose, as after a start that failed."""
        has_feedback = (self._dir / FEEDBACK_FILE).exists()
        return not (self.state or self.last_step or self._has_export or has_feedback)

    @property
    def _finished_step(self) -> int:
        """The step at which the run last finished, or 0. Its export may have been moved away."""
        if self.record.exported_step is not None:
            return self.record.exported_step
        is_at_end = self.last_step == self.saved.get("run.steps")
        # The first release recorded no export, and a kill may come just after one.
        is_finished = is_at_end and (self._has_export or not self.record.inputs)
        return self.last_step if is_finished else 0

    @property
    def is_exported(self) -> bool:
        """An export of unknown step is written again, if a checkpoint has the same step."""
        steps = last_step(self._config)
        if not self.state or not self._has_export or self._finished_step != steps:
            return False
        return self.record.exported_step == steps or self.state.step < steps

    def check_steps(self, changes: list[_Difference]) -> None:
        finished = self._finished_step
        if not self.state:
            is_library = not self._config.method.trains_weights
            every = 1 if is_library else self.saved.get("run.save_every", 0)
            has_finished = bool(finished) or self._has_export
            check_can_start_again(self._dir, self.last_step, every, has_finished=has_finished)
            return
        check_not_past_end(self._config, max(self.state.step, finished))
        if self.state.step < finished and changes and not self.is_exported:
            raise UserError(
                f"{changes[0].describe()}. The run in {self._dir} finished at step {finished}, but "
                f"its newest sound checkpoint is of step {self.state.step}, so finished steps "
                f"would be replaced; undo the change {REMEDY}"
            )

    def changes(self) -> list[_Difference]:
        """Returns the changes to the job that a resume can apply, and refuses any other."""
        stages = self.saved.get("curriculum.stages", self._config.curriculum.stages)
        if len(stages) != len(self._config.curriculum.stages):
            raise UserError(
                f"curriculum.stages: the run in {self._dir} has {len(stages)}; "
                "choose another run.dir"
            )
        self._check_trained_models()
        before, now = self.saved.get("run.start_from"), self._config.run.start_from
        if now and self.state and not self._is_same_place(before, now):
            raise UserError(
                f"run.start_from is {now}, but the run in {self._dir} started from "
                f"{before or 'model.path'}; restore it {REMEDY}"
            )
        return [*self._changed_values(), *self._changed_contents()]

    def _check_trained_models(self) -> None:
        """Refuses other trained models than the checkpoint has. The saved config may be lost."""
        if not self.state:
            return
        before = sorted(self.state.algorithm.get(STATE_KEY, {}).keys() - {POLICY})
        if before != sorted(self._config.roles.trained):
            raise UserError(
                f"roles.models: beside the policy, the run in {self._dir} trains "
                f"{', '.join(before) or 'no model'}; restore that {REMEDY}"
            )

    def _changed_values(self) -> Iterator[_Difference]:
        # Where all of a key's contents can be compared, its path does not matter.
        parts = {(own.key, own.part) for own in self._inputs}
        known = {own.key for own in self.record.inputs}
        known -= {own.key for own in self.record.inputs if (own.key, own.part) not in parts}
        old_defaults, today = outdated(self._dir, self.saved), todays_defaults()
        for key, value in self._config.flat().items():
            before = self.saved.get(key, value)
            is_new_default = key in old_defaults and value == today[key]
            if (is_new_default and is_operational(key)) or (key in PATH_KEYS and key in known):
                continue
            if self._is_same(key, before, value):
                continue
            if key in marked(Resume.FIXED):
                raise fixed_key_error(self._dir, key, before, value)
            if not key.startswith(("run.", "trackers.")):
                yield _Difference(key, values=(before, value))

    def _is_same(self, key: str, before: Any, now: Any) -> bool:
        if key not in PATH_KEYS and key not in NESTED_KEYS:
            return bool(before == now)
        if key in NESTED_KEYS and self.record.inputs:  # whose paths all have fingerprints
            return bool(_without_folders(before) == _without_folders(now))
        return self._is_same_place(before, now)

    def _is_same_place(self, before: Any, now: Any) -> bool:
        was = Path(self.saved.get("run.dir", self._dir))
        return now in (before, moved(before, was, self._dir))

    def _changed_contents(self) -> Iterator[_Difference]:
        for now in self._inputs:
            before = self._earlier(now)
            if not before or before.digest == now.digest:
                continue
            if before.digest == now.earlier_digest and now.part != "held-out tasks":
                if now.part == "tasks":
                    added = (now.count or 0) - (before.count or 0)
                    yield _Difference(now.key, f"{added:,} task(s) were appended")
                continue
            models = self._config.models.items()  # another teacher may be chosen on purpose
            is_teacher = any(now.key == (s.key or role) and not s.trains for role, s in models)
            frozen = self._config.roles.local.keys() - self._config.roles.trained
            is_teacher |= now.key in ("reward_model.path", *(f"{key_of(n)}.path" for n in frozen))
            is_chosen = is_teacher and not self._is_same_place(before.source, now.source)
            if now.part in _FIXED_PARTS and not is_chosen:
                raise UserError(self._refusal(before, now))
            yield _Difference(now.key, f"its {now.part} changed")

    def _earlier(self, now: Fingerprint) -> Fingerprint | None:
        """The first release kept only the number of tasks, so the tasks are taken on trust."""
        count = self.state and self.state.tasks
        if self.record.inputs or now.key != "data.train" or not count or count == now.count:
            return self.record.input(now.key, now.part)
        now.earlier_digest = "trusted" if count < (now.count or 0) else None
        return now.model_copy(update={"digest": "trusted", "count": count})

    def _refusal(self, before: Fingerprint, now: Fingerprint) -> str:
        problem = f"{now.key}: {now.source} does not have the {now.part} of the run in {self._dir}"
        if now.count is None:
            return f"{problem}; restore the original {REMEDY}"
        unit = "task(s)" if now.part == "tasks" else "file(s)"
        return (
            f"{problem}. That had {before.count:,} {unit}, of which some are edited, reordered or "
            f"gone, and a resume can only add more at the end{self._of_a_mix}; "
            f"restore them {REMEDY}"
        )

    @property
    def _of_a_mix(self) -> str:
        specs = set_specs(self._config.data.train) + set_specs(self.saved.get("data.train"))
        has_weights = any(spec.weight for spec in specs)
        return " (or, with weights, change nothing; run.start_from can)" if has_weights else ""

    def new_record(self) -> RunRecord:
        values = with_references(self._config.flat())
        settings = {key: values[key] for key in (*marked(Resume.FIXED), "run.dir")}
        return RunRecord(inputs=self._inputs, settings=settings, defaults=todays_defaults())

    def next_record(self, state: RunState, changes: list[_Difference]) -> RunRecord:
        """The steps after the checkpoint run again, so what changed in them now changes here."""
        step, record = state.step, self.new_record()
        record.dir, record.exported_step = self.record.dir, self._exported_step()
        record.first_step, record.placement = self.record.first_step, self.record.placement
        record.defaults |= defaults_of_run(self._dir)
        record.appended = self._appended(state)
        if record.appended != self.record.appended:
            tasks = [own for own in self.record.inputs if own.part == "tasks"]
            record.before_append = Tasks(step=step, inputs=tasks, appended=self.record.appended)
        record.changes = [
            *(Change(after_step=min(c.after_step, step), what=c.what) for c in self.record.changes),
            *(Change(after_step=step, what=change.describe()) for change in changes),
        ]
        in_score = {
            TRAINING_SCORE: marked(Resume.RESCORES, Resume.RESCORES_TRAINING),
            HELD_OUT_SCORE: marked(Resume.RESCORES, Resume.RESCORES_HELD_OUT),
        }
        rollout = self._config.rollout
        if rollout.eval_samples > 1 and rollout.eval_temperature == "auto":
            in_score[HELD_OUT_SCORE] += ("rollout.temperature",)
        is_rescored = any(change.key in in_score[HELD_OUT_SCORE] for change in changes)
        record.held_out_scoring = self.record.held_out_scoring + is_rescored
        for score, keys in in_score.items():
            # An evaluation that a stop cut short is made up for, in the new way.
            is_scored = any(row["step"] == step and score in row for row in self._rows)
            first = step + (is_scored or score == TRAINING_SCORE)
            steps = {min(own, first) for own in self.record.rescored_from.get(score, [])}
            if any(change.key in keys for change in changes):
                steps.add(first)
            if steps:
                record.rescored_from[score] = sorted(steps)
        return record

    def _exported_step(self) -> int | None:
        """A guess that it is the job's last step is left out, as `is_exported` would believe it."""
        is_behind = 0 < self._finished_step < self._config.run.steps
        return self._finished_step if is_behind else self.record.exported_step

    def _appended(self, state: RunState) -> dict[int, list[tuple[int, int]]]:
        appended = dict(self.record.appended)
        positions = state.groups_taken[1:] if self._config.stage_schedule else [state.groups_taken]
        for stage, position in enumerate(map(position_in, positions)):
            key = data_key(self._config, stage)
            now = next((own for own in self._inputs if (own.key, own.part) == (key, "tasks")), None)
            if now and (before := self._earlier(now)) and before.count != now.count:
                growth = [*appended.get(stage, []), (position, before.count or 0)]
                kept = [(at, count) for at, count in growth if at < position]
                appended[stage] = [*kept, (position, growth[len(kept)][1])] if position else []
        return appended


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_folders(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value
