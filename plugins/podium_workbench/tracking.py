"""Records runs in MLflow. The task key `listeners = "mlflow"` enables it."""

import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import override

from podium.errors import InputError, format_install_hint
from podium.events import Listener, RunStart, TrialEnd
from podium.results import Result

DEFAULT_EXPERIMENT = "podium"
ARTIFACTS = ("result.json", "plan.json")
"""The other outputs hold rows of the data, which must not reach a tracking server unasked."""


class MlflowListener(Listener):
    """Logs a run's task keys, trial scores and result to the store in MLFLOW_TRACKING_URI."""

    @override
    def on_run_start(self, event: RunStart) -> None:
        if find_spec("mlflow") is None:
            raise InputError(f"it needs mlflow: {format_install_hint('tracking')}.")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        # mlflow-skinny has no SQL store, so a directory is its only local one.
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        mlflow = import_module("mlflow")
        is_configured = mlflow.is_tracking_uri_set()
        self._client = mlflow.MlflowClient(None if is_configured else Path("mlruns").absolute().as_uri())
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", DEFAULT_EXPERIMENT)
        experiment = self._client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else self._client.create_experiment(name)
        directory = event.output_directory.absolute()
        run = self._client.create_run(
            experiment_id, tags={"directory": str(directory)}, run_name=directory.name
        )
        self._run_id = run.info.run_id
        self._trial_count = 0
        self._log_parameters({"seed": event.seed, "budget": event.budget})

    @override
    def on_trial_end(self, event: TrialEnd) -> None:
        self._trial_count += 1
        if event.score is not None:
            self._client.log_metric(self._run_id, "trial_score", event.score, step=self._trial_count)

    @override
    def on_run_end(self, result: Result) -> None:
        keys = {f"task.{key}": value for key, value in result.task.items()}
        self._log_parameters(keys | result.model_dump(include={"metric", "validator", "blend", "data_hash"}))
        names = {"validation_score", "validation_standard_error", "seconds", "latency_ms"}
        for name, value in result.model_dump(include=names, exclude_none=True).items():
            self._client.log_metric(self._run_id, name, value)
        for name in ARTIFACTS:
            self._client.log_artifact(self._run_id, str(result.folder / name))
        self._client.set_terminated(self._run_id)

    @override
    def on_run_error(self, error: BaseException) -> None:
        self._client.set_tag(self._run_id, "error", f"{error!r:.1000}")
        self._client.set_terminated(
            self._run_id, "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
        )

    def _log_parameters(self, parameters: dict[str, object]) -> None:
        for name, value in parameters.items():
            self._client.log_param(self._run_id, name, value)
