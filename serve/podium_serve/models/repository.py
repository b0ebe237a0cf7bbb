"""The served models, synchronized with their directory.

A request's model name is only a dictionary key, never part of a path, which prevents path traversal.
"""

import logging
import os
import time
from contextlib import suppress
from pathlib import Path

import grpc

from podium.errors import InputError, PodiumError, suggest_name
from podium_serve.models.bundle_model import BundleModel
from podium_serve.models.discovery import (
    find_onnx_file,
    get_single_model_name,
    list_model_files,
    list_model_paths,
    list_versions,
)
from podium_serve.models.onnx_model import OnnxModel
from podium_serve.models.rollout import ROLLOUT_FILENAME, Rollout, Routes, parse_rollout
from podium_serve.models.served_model import ServedModel
from podium_serve.observability.logging import log_event
from podium_serve.observability.metrics import BUNDLE_LOADS
from podium_serve.wire.messages import StatusError

type ModelKey = tuple[str, str]
"""A model's name and version."""
type Fingerprint = frozenset[tuple[str, int, int, int]]
NO_BUNDLE: Fingerprint = frozenset()


class ModelRepository:
    """Loads, replaces and unloads models as their directories change.

    Args:
        root: A run, bundle or ONNX file, or a directory of them as NAME or NAME/VERSION.
        name: The name of a single model. None uses the name of `root`.
        threads: The number of scoring threads per batch.
        accepts_events: Whether each bundle that stores tables gets an event log.

    Attributes:
        models: The models by name and then by ascending version. The dictionary is replaced and never
            modified, so readers need no lock.
        routes: The roll-out of each model that accepts requests, by name. It is replaced likewise.
    """

    def __init__(self, root: Path, name: str | None, threads: int, accepts_events: bool) -> None:
        self._root = root
        self._threads = threads
        self._accepts_events = accepts_events
        self._single_name = get_single_model_name(root, name)
        self._directories: dict[ModelKey, Path] = {}
        self._last_scan: dict[ModelKey, Fingerprint | None] = {}
        self._last_attempts: dict[ModelKey, Fingerprint | None] = {}
        self.models: dict[str, dict[str, ServedModel]] = {}
        self._model_directories: dict[str, Path] = {}
        self._last_rollout_scan: dict[str, bytes | None] = {}
        self._rollout_attempts: dict[str, bytes | None] = {}
        self._rollouts: dict[str, Rollout] = {}
        self.routes: dict[str, Routes] = {}

    def get_routes(self, name: str, version: str) -> Routes:
        """Return the routes of the model `name`, whose `models` include `version`.

        Raises:
            StatusError: NOT_FOUND, if there is no such model, version or alias.
        """
        routes_by_name = self.routes
        if (routes := routes_by_name.get(name)) is None:
            message = f"Unknown model_name {name[:100]!r}. {suggest_name(name[:100], routes_by_name)}"
        elif version in routes.models:
            return routes
        else:
            choices = ", ".join(filter(None, routes.models))
            message = f"Model {name!r} has no version {version[:100]!r}. Choose from: {choices}."
        raise StatusError(grpc.StatusCode.NOT_FOUND, message)

    def get_model(self, name: str, version: str) -> ServedModel:
        """Return the model `name` at `version`: a number, an alias, or "" for the default.

        Raises:
            StatusError: NOT_FOUND, if there is no such model, version or alias.
        """
        return self.get_routes(name, version).models[version]

    def list_models(self) -> list[ServedModel]:
        """Return every version of every model."""
        return [model for versions in self.models.values() for model in versions.values()]

    def load_models(self) -> None:
        """Load the initial models.

        Raises:
            InputError: No model could be loaded.
        """
        self._last_scan = self._scan_directories()
        self._last_rollout_scan = self._read_rollout_files()
        errors = self.refresh()
        if not self.routes:
            remedy = "Give a run, a bundle or an ONNX file, or a directory of them."
            raise InputError(" ".join(errors) or f"{self._root} holds no model. {remedy}")

    def refresh(self) -> list[str]:
        """Apply the changes that are stable since the previous scan, and return the load errors."""
        previous_scan = self._last_scan
        self._last_scan = self._scan_directories()
        errors = self._refresh_rollouts()
        changes = {
            key: fingerprint
            for key, fingerprint in self._last_scan.items()
            if key in previous_scan
            and fingerprint == previous_scan[key]
            and fingerprint != self._last_attempts.get(key, NO_BUNDLE)
        }
        for name in sorted({name for name, _ in changes}):
            for key in (key for key in changes if key[0] == name):
                self._last_attempts[key] = fingerprint = changes[key]
                if fingerprint is None:
                    self._unload_model(key)
                elif fingerprint and (reason := self._load_model(key, fingerprint)):
                    errors.append(reason)
            # Once for all versions, so that the default does not depend on the order of the changes.
            self._update_routes(name)
        return errors

    def _read_rollout_files(self) -> dict[str, bytes | None]:
        """Return the contents of each model's rollout file: empty if absent, and None if unreadable."""
        contents: dict[str, bytes | None] = {}
        for name, directory in self._model_directories.items():
            try:
                contents[name] = (directory / ROLLOUT_FILENAME).read_bytes()
            except FileNotFoundError, NotADirectoryError:
                contents[name] = b""
            except OSError:
                contents[name] = None
        return contents

    def _refresh_rollouts(self) -> list[str]:
        """Apply the rollout files that have changed and are stable, and return their errors."""
        previous_scan = self._last_rollout_scan
        self._last_rollout_scan = self._read_rollout_files()
        errors = []
        for name, content in self._last_rollout_scan.items():
            if (name, content) not in previous_scan.items() or (
                name,
                content,
            ) in self._rollout_attempts.items():
                continue
            self._rollout_attempts[name] = content
            path = self._model_directories[name] / ROLLOUT_FILENAME
            try:
                if content is None:
                    raise InputError(f"{path} cannot be read. Check its permissions.")
                self._rollouts[name] = parse_rollout(content, path)
            except InputError as error:
                log_event("rollout_refused", logging.ERROR, model=name, reason=str(error))
                errors.append(str(error))
            else:
                self._update_routes(name)
        return errors

    def _update_routes(self, name: str) -> None:
        routes = dict(self.routes)
        previous = routes.pop(name, None)
        # Without valid settings the default is unknown, so the model is not served.
        if name in self.models and name in self._rollouts:
            directory = self._model_directories[name]
            routes[name] = Routes(self.models[name], self._rollouts[name], previous, directory)
        self.routes = routes
        if name in routes:
            routes[name].log_selection()

    def _scan_directories(self) -> dict[ModelKey, Fingerprint | None]:
        with suppress(OSError):
            model_directories = (
                {self._single_name: self._root} if self._single_name else list_model_paths(self._root)
            )
            self._model_directories |= model_directories
            for name, model_directory in model_directories.items():
                self._directories |= {
                    (name, version): directory
                    for version, directory in list_versions(model_directory).items()
                }
        return {key: self._compute_fingerprint(directory) for key, directory in self._directories.items()}

    def _compute_fingerprint(self, directory: Path) -> Fingerprint | None:
        """Return the file stats of the bundle: empty if `directory` has none, and None if it was removed."""
        try:
            stats = {str(path): path.stat() for path in list_model_files(directory)}
        except InputError, OSError:
            return NO_BUNDLE if directory == self._root or os.path.lexists(directory) else None
        return frozenset((path, stat.st_ino, stat.st_mtime_ns, stat.st_size) for path, stat in stats.items())

    def _load_model(self, key: ModelKey, fingerprint: Fingerprint) -> str | None:
        (name, version) = key
        directory = self._directories[key]
        start_time = time.perf_counter()
        reason = None
        try:
            model = self._create_model(name, version, directory)
        except Exception as error:
            reason = str(error) if isinstance(error, PodiumError) else f"{directory} is damaged: {error!r}"
        if self._compute_fingerprint(directory) != fingerprint:
            # The files that were read may belong to two bundles. A later scan loads the newer one.
            self._last_attempts[key] = NO_BUNDLE
            return f"{directory} changed while it was being read. Try again."
        BUNDLE_LOADS.labels(name, version, "refused" if reason else "loaded").inc()
        if reason:
            log_event("refused", logging.ERROR, model=name, version=version, reason=reason)
        else:
            self._replace_model(key, model)
            log_event(
                "loaded", model=name, version=version, seconds=round(time.perf_counter() - start_time, 3)
            )
        return reason

    def _create_model(self, name: str, version: str, path: Path) -> ServedModel:
        if file := find_onnx_file(path):
            return OnnxModel(name, version, file, self._threads)
        return BundleModel(name, version, path, self._threads, self._accepts_events)

    def _unload_model(self, key: ModelKey) -> None:
        del self._directories[key], self._last_attempts[key]
        self._replace_model(key, None)
        log_event("retired", model=key[0], version=key[1])

    def _replace_model(self, key: ModelKey, model: ServedModel | None) -> None:
        name, version = key
        versions = dict(self.models.get(name, {}))
        previous = versions.pop(version, None)
        versions |= {version: model} if model else {}
        models = self.models | {
            name: {version_name: versions[version_name] for version_name in sorted(versions, key=int)}
        }
        self.models = {name: versions for name, versions in models.items() if versions}
        if previous:
            previous.flush_metrics()
