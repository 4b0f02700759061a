"""Each tracker's own library, behind one interface. Only `process.py` makes these."""

import os
import re
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import yaml


@dataclass(frozen=True)
class Opening:
    folder: Path  # for whatever the library keeps on this machine
    project: str
    run_name: str
    config: dict[str, Any]
    run_id: str | None  # of the run to continue


class Library(Protocol):
    run_id: str

    def log(self, step: int, metrics: dict[str, float]) -> None:
        """Logs a step, which may come again when the run has gone back to a checkpoint."""

    def finish(self, failed: bool) -> None: ...


class _TensorBoard:
    def __init__(self, opening: Opening) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self.run_id = opening.run_id or _new_id()
        self._writer = EventFileWriter(str(opening.folder))
        self._config = text_pb("config", f"```\n{yaml.dump(opening.config, allow_unicode=True)}```")
        self._last_step: int | None = None

    def log(self, step: int, metrics: dict[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.compat.proto.summary_pb2 import Summary

        if self._last_step is None or step <= self._last_step:
            # Readers then forget all that they have from this step on.
            self._add(step, session_log=SessionLog(status=SessionLog.START))
            self._add(step, summary=self._config)
        values = [Summary.Value(tag=key, simple_value=value) for key, value in metrics.items()]
        self._add(step, summary=Summary(value=values))
        self._writer.flush()
        self._last_step = step

    def finish(self, failed: bool) -> None:
        self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))


class _SwanLab:
    def __init__(self, opening: Opening) -> None:
        import swanlab

        self.run_id = opening.run_id or _new_id()
        self._run = swanlab.init(
            project=opening.project,
            name=opening.run_name,
            id=self.run_id,
            resume="allow",
            config=opening.config,
            log_dir=str(opening.folder),
            on_online_error="raise",  # or it would go offline, and tell only its log
            settings=swanlab.Settings(probe={"git": False}),  # a remote's URL may hold a token
        )

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log(metrics, step=step)

    def finish(self, failed: bool) -> None:
        self._run.finish("aborted" if failed else "success")


class _WandB:
    def __init__(self, opening: Opening) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self.run_id = opening.run_id or _new_id()
        self._run = wandb.init(
            project=opening.project,
            name=opening.run_name,
            id=self.run_id,
            resume="allow",
            config=opening.config,
            dir=opening.folder,
            settings=wandb.Settings(disable_git=True),  # a remote's URL may hold a token
        )
        # Its own axis drops any step that does not increase, so ours is a metric.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class _MLflow:
    def __init__(self, opening: Opening) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        if not os.environ.get("MLFLOW_TRACKING_URI"):  # mlflow-skinny has no database
            os.environ["MLFLOW_TRACKING_URI"] = opening.folder.as_uri()
            os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        import mlflow

        self._client = mlflow.MlflowClient()
        self.run_id = opening.run_id or self._new_run(opening)
        self._client.update_run(self.run_id, status="RUNNING")
        self._describe({key: str(value) for key, value in opening.config.items()})

    def log(self, step: int, metrics: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now_ms = int(time.time() * 1000)
        batch = [Metric(_mlflow_name(key), value, now_ms, step) for key, value in metrics.items()]
        self._client.log_batch(self.run_id, batch)

    def finish(self, failed: bool) -> None:
        self._client.set_terminated(self.run_id, "FAILED" if failed else "FINISHED")

    def _new_run(self, opening: Opening) -> str:
        found = self._client.get_experiment_by_name(opening.project)
        where = found.experiment_id if found else self._client.create_experiment(opening.project)
        return self._client.create_run(where, run_name=opening.run_name).info.run_id

    def _describe(self, config: dict[str, str]) -> None:
        """Logs the config as parameters. Those cannot change, so a new value is a tag."""
        from mlflow.entities import Param, RunTag

        known = self._client.get_run(self.run_id).data.params
        self._client.log_batch(
            self.run_id,
            params=[Param(key, value) for key, value in config.items() if key not in known],
            tags=[
                RunTag(key, value)
                for key, value in config.items()
                if known.get(key, value) != value
            ],
        )


def _mlflow_name(key: str) -> str:
    """A name that MLflow takes.

    It refuses a whole batch for one odd character, and its file store for a/b beside a/b/c.
    """
    section, slash, rest = re.sub(r"[^/\w.\- ]", "_", key).partition("/")
    return section + slash + rest.replace("/", ".")


def _new_id() -> str:
    return uuid.uuid4().hex[:16]


# By the name that the config, the module and our extra all have.
LIBRARIES: dict[str, Callable[[Opening], Library]] = {
    "tensorboard": _TensorBoard,
    "swanlab": _SwanLab,
    "wandb": _WandB,
    "mlflow": _MLflow,
}
