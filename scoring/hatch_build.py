"""Hatchling hooks that derive the scoring install from the repository's pyproject.toml."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))


class ScoringMetadataHook(MetadataHookInterface):
    """Copies the project's metadata, and divides its requirements as scoring/pyproject.toml specifies."""

    def update(self, metadata: dict[str, Any]) -> None:
        """Add the dynamic fields to the `project` table `metadata`."""
        project = PYPROJECT["project"]
        requirements = {Requirement(text).name: text for text in project["dependencies"]}
        for name in self.config["training"]:
            del requirements[name]
        extras = {name: project["optional-dependencies"][name] for name in self.config["extras"]}
        for extra in ("steps", "csv"):
            extras[extra] = [requirements.pop(name) for name in self.config[extra]]
        metadata |= {key: project[key] for key in ("requires-python", "scripts", "entry-points")}
        metadata |= {"dependencies": list(requirements.values()), "optional-dependencies": extras}


class ScoringBuildHook(BuildHookInterface):
    """Includes the project's packages, which Hatchling cannot select from outside this directory."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Add each package to `build_data`, for any build `version`."""
        for package in PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
            build_data["force_include"][str(ROOT / package)] = Path(package).name
