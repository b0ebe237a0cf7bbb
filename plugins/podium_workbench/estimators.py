"""Podium as scikit-learn estimators."""

import tempfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite, check_is_fitted, validate_data

import podium
from podium.arrays import Array, Rows, select_top_class
from podium.bundle import Bundle, build_request
from podium.registry import get_installed_registry
from podium_table.domain import MIN_ROWS
from podium_table.labels import encode_labels
from podium_table.targets import choose_metric, log_positive_label

TARGET = "(y)"


class _PackedBundle:
    """A bundle's files as bytes, so that a fitted estimator pickles and needs no directory."""

    def __init__(self, directory: Path) -> None:
        paths = (path for path in directory.rglob("*") if path.is_file())
        self.files = {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}

    def __getstate__(self) -> dict[str, Any]:
        return {"files": self.files}

    def unpack_files(self, directory: Path) -> None:
        """Write the bundle's files into `directory`."""
        for name, contents in self.files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(contents)

    @cached_property
    def bundle(self) -> Bundle:
        """The bundle, loaded on first use."""
        # Steps memory-map their files, so the directory must live as long as this object.
        self._directory = tempfile.TemporaryDirectory(prefix="podium-", ignore_cleanup_errors=True)
        self.unpack_files(Path(self._directory.name))
        return podium.load(self._directory.name)


class _PodiumEstimator(BaseEstimator):
    """The fitting and prediction that the regressor and the classifier share."""

    _default_metric: str

    def __init__(
        self,
        budget: float = 60,
        *,
        metric: Any = None,
        keys: Mapping[str, Any] | None = None,
        n_jobs: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.budget = budget
        self.metric = metric
        self.keys = keys
        self.n_jobs = n_jobs
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        # Without `trials`, the result depends on the elapsed time.
        tags.non_deterministic = "trials" not in (self.keys or {})
        return tags

    def save(self, folder: Path | str) -> None:
        """Write the bundle for `podium serve`. Its classes are indices into `classes_`.

        Args:
            folder: The output directory, which must not exist.
        """
        check_is_fitted(self, "packed_")
        Path(folder).mkdir(parents=True)
        self.packed_.unpack_files(Path(folder))

    def _fit_bundle(self, x: Any, y: Array, **overrides: Any) -> Self:
        frame = self._build_frame(x, reset=True)
        check_consistent_length(frame, y)
        keys = {"metric": self.metric or self._default_metric, **(self.keys or {}), **overrides}
        task = podium.Task(train=frame.assign(**{TARGET: y}), target=[TARGET], **keys)
        if (choose_metric(task, pd.Series(y), get_installed_registry()).takes == "value") == is_classifier(
            self
        ):
            raise ValueError(
                f"{type(self).__name__} cannot use the metric {task.metric!r}. "
                f"Choose a {'classification' if is_classifier(self) else 'regression'} metric."
            )
        seed = int(check_random_state(self.random_state).randint(2**31))
        cores = max(self.n_jobs or 0, 0) or None
        with tempfile.TemporaryDirectory(prefix="podium-") as run_directory:
            out = Path(run_directory)
            self.result_ = podium.run(task, self.budget, out, seed=seed, cores=cores, quiet=True)
            self.packed_ = _PackedBundle(out / "model")
        return self

    def _validate_targets(self, y: Any) -> Array:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        y = column_or_1d(y, warn=True)
        assert_all_finite(y, input_name="y")
        return y

    def _build_frame(self, x: Any, reset: bool) -> pd.DataFrame:
        """Return `x` as a frame. A DataFrame keeps its column types; any other input must be numeric."""
        check_options = {"ensure_all_finite": False, "ensure_min_samples": MIN_ROWS if reset else 1}
        x = validate_data(self, x, reset=reset, skip_check_array=isinstance(x, pd.DataFrame), **check_options)
        names = getattr(self, "feature_names_in_", [f"x{index}" for index in range(self.n_features_in_)])
        return pd.DataFrame(x).set_axis(names, axis=1).reset_index(drop=True)

    def _compute_outputs(self, x: Any) -> Rows:
        check_is_fitted(self, "packed_")
        bundle = self.packed_.bundle
        return bundle.score(build_request(bundle.manifest, self._build_frame(x, reset=False)))


class PodiumRegressor(RegressorMixin, _PodiumEstimator):
    """A Podium run as a scikit-learn regressor.

    Args:
        budget: The time limit of `fit`, in seconds.
        metric: A metric's name, a `podium.Metric` or a function. None means rmse.
        keys: Further task keys, such as `{"time": "day"}`.
        n_jobs: The number of cores. None or a negative value uses all.
        random_state: The seed, or a `RandomState`.

    Attributes:
        result_: The run's `Result`, with its leaderboard.
    """

    _default_metric = "rmse"

    def fit(self, X: Any, y: Any) -> Self:
        """Run the search on features `X` [N, D] and targets `y` [N], and return the estimator."""
        return self._fit_bundle(X, self._validate_targets(y).astype(float))

    def predict(self, X: Any) -> Array:
        """Return predicted values [N] for `X` [N, D]."""
        return self._compute_outputs(X)["prediction"]


class PodiumClassifier(ClassifierMixin, _PodiumEstimator):
    """A Podium run as a scikit-learn classifier.

    Args:
        budget: The time limit of `fit`, in seconds.
        metric: A metric's name, a `podium.Metric` or a function. None means logloss.
        keys: Further task keys, such as `{"time": "day"}`.
        n_jobs: The number of cores. None or a negative value uses all.
        random_state: The seed, or a `RandomState`.

    Attributes:
        classes_: The sorted class labels [K].
        result_: The run's `Result`, with its leaderboard.
    """

    _default_metric = "logloss"

    def fit(self, X: Any, y: Any) -> Self:
        """Run the search on features `X` [N, D] and labels `y` [N], and return the estimator."""
        y = self._validate_targets(y)
        check_classification_targets(y)
        self.classes_, class_indices = np.unique(y, return_inverse=True)
        # As in scikit-learn, every distinct value is a class. Only the positive label follows Podium's rule.
        labels = encode_labels(pd.Series(y, name="y"), (self.keys or {}).get("positive_label"))
        if len(self.classes_) == len(labels.classes) == 2:
            log_positive_label(labels)
            return self._fit_bundle(X, class_indices, positive_label=int(class_indices[labels.codes == 1][0]))
        return self._fit_bundle(X, class_indices, positive_label=None)

    def predict_proba(self, X: Any) -> Array:
        """Return probabilities of shape [N, K], with columns in the order of `classes_`."""
        return self._order_probabilities(self._compute_outputs(X)["prediction"])

    def predict(self, X: Any) -> Array:
        """Return labels [N] for `X`: the most probable class, or by a label metric's tuned threshold."""
        outputs = self._compute_outputs(X)
        if "label" in outputs:
            return self.classes_[outputs["label"].astype(int)]
        return self.classes_[select_top_class(self._order_probabilities(outputs["prediction"]))]

    def _order_probabilities(self, prediction: Array) -> Array:
        if prediction.ndim > 1:
            return prediction
        class_indices = [int(label) for label in self.packed_.bundle.manifest.classes]
        return np.column_stack([1 - prediction, prediction])[:, class_indices]
