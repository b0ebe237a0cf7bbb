"""Roll-outs: which version of a model answers a request."""

import itertools
import logging
import math
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from podium.atomic_write import write_atomically
from podium.errors import InputError, suggest_name
from podium_serve.models.served_model import ServedModel
from podium_serve.observability.logging import log_event

ROLLOUT_FILENAME = "rollout.toml"
DEFAULT_RECORD_FILENAME = ".default-version"

# Multiples of this number are evenly spread modulo 1, so even a short run of calls matches the weights.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2

type _Version = Annotated[str, Field(pattern=r"^[0-9]+$")]


class Rollout(BaseModel):
    """The contents of a model's rollout.toml.

    Attributes:
        default: The version for requests that name none. None selects it automatically.
        canary: The fraction of those requests, from 0 to 1, for each other version.
        shadow: A version that also scores those requests, without answering them.
        aliases: The version for each name that a request may give as its version.
    """

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    default: _Version | None = None
    canary: dict[_Version, Annotated[float, Field(ge=0, le=1, strict=True)]] = {}
    shadow: _Version | None = None
    aliases: dict[Annotated[str, Field(pattern=r"^[A-Za-z][\w.-]*$")], _Version] = {}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.default is None and (self.canary or self.shadow):
            # Otherwise, deleting a canary's line would promote it instead of rolling it back.
            raise ValueError("canary and shadow require default, the version that they are compared with")
        if (total := math.fsum(self.canary.values())) > 1:
            raise ValueError(f"the canary weights sum to {total}, expected at most 1")
        return self


def parse_rollout(content: bytes, path: Path) -> Rollout:
    """Return the settings in `content`, which was read from `path`.

    Raises:
        InputError: The syntax, a key or a value is invalid.
    """
    try:
        fields = tomllib.loads(content.decode("utf-8-sig"))
        for key in fields:
            if key not in Rollout.model_fields:
                raise InputError(
                    f"{path} has the unknown key {key!r}. {suggest_name(key, Rollout.model_fields)}"
                )
        return Rollout.model_validate(fields)
    except ValidationError as error:
        details = error.errors()[0]
        location = ".".join(map(str, details["loc"])) or "the file"
        raise InputError(f"{path}: {location} is {details['input']!r}. {details['msg']}.") from error
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct it.") from error


class Routes:
    """A roll-out applied to the loaded versions of one model. An entry that cannot be applied is logged.

    Args:
        versions: The loaded versions, in ascending order. There must be at least one.
        rollout: The model's settings.
        previous: The routes that these replace, or None.
        directory: The model's directory, where a default that its contents do not imply is recorded.

    Attributes:
        default: The version for requests that name none.
        shadow: The version that also scores those requests, or None.
        models: The version for each `model_version` of a request: a number, an alias, or "".
    """

    def __init__(
        self, versions: Mapping[str, ServedModel], rollout: Rollout, previous: Routes | None, directory: Path
    ) -> None:
        record_path = directory / DEFAULT_RECORD_FILENAME
        recorded_version = _read_record(record_path)
        reference = previous.default if previous else versions.get(recorded_version or "")
        self._versions = versions
        self._call_counter = itertools.count()
        self.default: ServedModel = _select_default(versions, rollout, reference)
        implied_default = _select_default(versions, Rollout(), None)
        if recorded_version != self.default.version and (
            recorded_version or self.default.signature.find_incompatibility(implied_default.signature)
        ):
            _write_record(record_path, self.default)
        if rollout.default:
            self._resolve_version("default", rollout.default)
        else:
            self._log_held_versions()
        self._canaries = [
            (model, weight)
            for version, weight in rollout.canary.items()
            if (model := self._resolve_canary(version))
        ]
        self.shadow = self._resolve_version("shadow", rollout.shadow) if rollout.shadow else None
        self._aliases = {
            alias: model
            for alias, version in rollout.aliases.items()
            if (model := self._resolve_version(f"aliases.{alias}", version))
        }
        self.models = {"": self.default, **versions, **self._aliases}

    def log_selection(self) -> None:
        """Log the versions that are in effect."""
        log_event(
            "routed",
            model=self.default.name,
            version=self.default.version,
            canary={model.version: weight for model, weight in self._canaries},
            shadow=self.shadow and self.shadow.version,
            aliases={alias: model.version for alias, model in self._aliases.items()},
        )

    def sample_model(self) -> ServedModel:
        """Return a canary or the default, in proportion to their weights, for a request with no version."""
        position = next(self._call_counter) * _GOLDEN_RATIO % 1
        for model, weight in self._canaries:
            if position < weight:
                return model
            position -= weight
        return self.default

    def _resolve_version(self, key: str, version: str) -> ServedModel | None:
        if version not in self._versions:
            self._log_warning("route_ignored", version, f"{key} names a version that is not loaded")
        return self._versions.get(version)

    def _resolve_canary(self, version: str) -> ServedModel | None:
        model = self._resolve_version("canary", version)
        if model and (reason := model.signature.find_incompatibility(self.default.signature)):
            self._log_warning("route_ignored", version, f"canary is incompatible with the default: {reason}")
            return None
        return model

    def _log_held_versions(self) -> None:
        for version, model in self._versions.items():
            if int(version) > int(self.default.version):
                reason = model.signature.find_incompatibility(self.default.signature)
                self._log_warning(
                    "incompatible", version, f"{reason}. To promote it, set default in {ROLLOUT_FILENAME}"
                )

    def _log_warning(self, event: str, version: str, reason: str) -> None:
        log_event(event, logging.WARNING, model=self.default.name, version=version, reason=f"{reason}.")


def _select_default(
    versions: Mapping[str, ServedModel], rollout: Rollout, reference: ServedModel | None
) -> ServedModel:
    """Return the pinned version, or else the highest one compatible with `reference`, the last default."""
    if rollout.default and rollout.default in versions:
        return versions[rollout.default]
    candidates = list(versions.values())
    if rollout.default:
        # The pinned version is still loading or was removed, and neither approves a higher version.
        if reference and reference.version in versions:
            return versions[reference.version]
        candidates = [model for model in candidates if int(model.version) < int(rollout.default)]
        candidates = candidates or list(versions.values())[:1]
    compatible_models = [
        model
        for model in candidates
        if reference
        and (
            model.version == reference.version
            or not model.signature.find_incompatibility(reference.signature)
        )
    ]
    default = compatible_models[-1] if compatible_models else candidates[0]
    for model in candidates[candidates.index(default) + 1 :]:
        if not model.signature.find_incompatibility(default.signature):
            default = model
    return default


def _read_record(path: Path) -> str | None:
    with suppress(OSError, UnicodeError):
        return path.read_text(encoding="utf-8")
    return None


def _write_record(path: Path, default: ServedModel) -> None:
    """Record `default` at `path`, so that a restart keeps its signature."""
    if not path.parent.is_dir():
        # The model is being deleted, and a write would create its directory again.
        return
    try:
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(default.version, encoding="utf-8")
    except InputError:
        reason = f"{path} cannot be written. Set default in {ROLLOUT_FILENAME}, or a restart may change it."
        log_event(
            "default_unrecorded", logging.WARNING, model=default.name, version=default.version, reason=reason
        )
