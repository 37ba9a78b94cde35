"""Finding config files, and reporting what is wrong with one."""

from pathlib import Path
from typing import Any

import yaml

from lit_rl.errors import InputError, first_line, suggestion

_SHIPPED = Path(__file__).parents[2] / "configs"


def find_config(name: str) -> Path:
    """The YAML file at this path, or the shipped config of this name."""
    shipped = {path.stem: path for path in _SHIPPED.glob("*.yaml")}
    path = Path(name).expanduser()
    if not path.is_file():
        if name not in shipped:
            raise InputError(f"There is no config file {name}.{suggestion(path.stem, shipped)}")
        path = shipped[name]
    return path


def read_config(path: Path) -> dict[str, Any]:
    try:
        contents = yaml.safe_load(path.read_text(encoding="utf-8"))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: broken YAML: {error.problem}") from None
    except (yaml.YAMLError, OSError, ValueError, RecursionError) as error:
        raise InputError(f"Can't read {path} as UTF-8 YAML: {first_line(error)}") from None
    if not isinstance(contents, dict):
        raise InputError(f"{path} must hold keys and values, such as `total_steps: 100000`")
    for section in ("model", "data", "trainer"):
        if contents.get(section, {}) is None:
            raise InputError(f"{path}: `{section}:` is empty. Fill it in, or remove the line.")
    return contents
