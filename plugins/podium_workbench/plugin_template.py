"""`podium new-plugin`: renders the plugin template."""

import re
from importlib.resources import files
from pathlib import Path
from string import Template

from podium.atomic_write import write_atomically
from podium.errors import InputError
from podium.hooks import API_VERSION

RESERVED_NAMES = {
    "table",
    "models",
    "deep",
    "text",
    "ctr",
    "recommend",
    "forecast",
    "graph",
    "workbench",
    "serve",
}
DESTINATIONS = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "hooks.py": "podium_$name/__init__.py",
    "parts.py": "podium_$name/parts.py",
    "tests.py": "tests/test_$name.py",
}


def write_plugin(name: str, parent: Path) -> Path:
    """Write an installable plugin project.

    Args:
        name: The plugin's name, such as "geo", with or without the prefix "podium-".
        parent: The directory in which to create the project.

    Returns:
        The project's directory, `parent / "podium-NAME"`.

    Raises:
        InputError: The name is invalid or reserved, or the directory exists.
    """
    short_name = re.sub(r"^podium[-_]", "", name.lower())
    if (
        not re.fullmatch(r"[a-z][a-z0-9]{0,30}([-_][a-z0-9]{1,30}){0,3}", short_name)
        or short_name in RESERVED_NAMES
    ):
        raise InputError(
            f"Plugin name {name!r} is invalid. Use letters, digits and hyphens, start with a letter, "
            f"and avoid {', '.join(sorted(RESERVED_NAMES))}."
        )
    substitutions = {
        "name": short_name.replace("-", "_"),
        "package": f"podium-{short_name.replace('_', '-')}",
        "api": API_VERSION,
    }
    if (directory := parent / str(substitutions["package"])).exists(follow_symlinks=False):
        raise InputError(f"{directory} already exists. Choose another name, or move it away.")
    with write_atomically(directory) as temporary_path:
        for source, destination in DESTINATIONS.items():
            text = (files("podium_workbench") / "template" / f"{source}.in").read_text(encoding="utf-8")
            path = temporary_path / Template(destination).substitute(substitutions)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(Template(text).substitute(substitutions), encoding="utf-8")
    return directory
