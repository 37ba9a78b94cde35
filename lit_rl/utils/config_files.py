"""Finding, reading and changing configs, with checks for common mistakes."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from lit_rl.utils.config_values import as_data
from lit_rl.utils.errors import InputError, first_line, suggestion

MAX_BYTES = 100_000
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases written out

_PACKAGE = Path(__file__).parents[1]
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_EXPONENT = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$")
_OTHER_BASE = re.compile(r"[-+]?(0\d+|\d+(:\d+)+)")  # YAML 1.1 reads 010 as 8, and 1:30 as 90
_COMMA_NUMBER = re.compile(r"[-+]?[\d.]+(,\d+)+(\.\d*)?([eE][-+]?\d+)?")


class _Loader(yaml.SafeLoader):
    """Also takes `3e-4` for a number, as YAML 1.2 does."""


class _Dumper(yaml.SafeDumper):
    """Quotes text that `_Loader` would take for a number."""


for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, "+-.0123456789")


def as_yaml(config: dict[str, Any]) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def find_config(name: str, only_shipped: bool = False) -> Path:
    """The YAML file at this path, or the shipped config of this name."""
    shipped = {path.stem: path for path in SHIPPED.glob("*.yaml")}
    path = Path(name).expanduser()
    if path.is_file() and not only_shipped:
        return path
    if name not in shipped:
        hint = suggestion(path.stem, shipped) or f" The shipped ones: {', '.join(sorted(shipped))}"
        raise InputError(f"There is no config file {name}.{hint}")
    return shipped[name]


def read_config(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
        contents = parse_yaml(content)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "it has a tab. Use spaces." if "'\\t'" in str(error.problem) else error.problem
        raise InputError(f"{path}{line}: broken YAML: {problem}") from None
    except yaml.reader.ReaderError:
        raise InputError(f"{path} is not UTF-8 text, or UTF-16 with a byte order mark") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Can't read {path}: {first_line(error)}") from None
    if not isinstance(contents, dict):
        raise InputError(f"{path} must hold keys and values, such as `total_steps: 100000`")
    for section in ("model", "data", "trainer"):
        if contents.get(section, {}) is None:
            raise InputError(f"{path}: `{section}:` is empty. Fill it in, or remove the line.")
    for key, count in Counter(map(flag_key, _dotted_keys(contents))).items():
        if count > 1:
            raise InputError(f"{path} sets {key} twice")
    return contents


def flag_key(key: str) -> str:
    """A dotted key as a flag names it, without the `init_args` of the model. `env` is short."""
    return "data.env" if key == "env" else key.replace("model.init_args.", "model.")


def with_settings(config: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a config, with these keys set. They are named as flags name them."""
    config = as_data(config)
    for key, value in settings.items():
        *groups, name = path = key.split(".")
        if groups[:1] == ["model"] and path[1] not in ("class_path", "dict_kwargs"):
            groups.insert(1, "init_args")
        section: Any = config
        for group in groups:
            if not isinstance(section.get(group) or {}, dict):
                raise InputError(f"Can't set {key}, because {group} is not a group of keys")
            section[group] = section = dict(section.get(group) or {})
        is_group = isinstance(section.get(name), dict) and isinstance(value, dict)
        section[name] = section[name] | value if is_group else value
    return dict(config)


def _dotted_keys(section: dict[Any, Any], prefix: str = "") -> Iterator[str]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _dotted_keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"


def parse_yaml(content: bytes) -> Any:
    """Parse YAML. Ambiguous values, and excessive nesting or aliases, also raise `YAMLError`."""
    depth = 0
    for event in yaml.parse(content, _Loader):  # unlike loading, this does not recurse
        if isinstance(event, yaml.ScalarEvent) and not event.style and "\xa0" in event.value:
            raise _fault(event, "it has a non-breaking space. Use plain ones.")
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _fault(event, f"it is nested more than {MAX_DEPTH} deep")
    root = yaml.compose(content, _Loader)
    for count, node in enumerate(_nodes(root, 0)):
        if count > MAX_VALUES:
            raise _fault(root, f"its aliases make more than {MAX_VALUES:,} values")
        _check_unambiguous(node)
    return yaml.load(content, _Loader)


def _nodes(node: Any, depth: int) -> Iterator[Any]:
    if depth > MAX_DEPTH:
        raise _fault(node, f"its aliases nest it more than {MAX_DEPTH} deep")
    yield node
    if isinstance(node, yaml.CollectionNode):
        for entry in node.value:
            for child in entry if isinstance(entry, tuple) else [entry]:
                yield from _nodes(child, depth + 1)


def _check_unambiguous(node: Any) -> None:
    comma = "has a comma in a number. Write 0.5 or 1000000, or a list as [64, 64]."
    if isinstance(node, yaml.ScalarNode) and not node.style and _COMMA_NUMBER.fullmatch(node.value):
        raise _fault(node, f"{node.value} {comma}")
    if isinstance(node, yaml.ScalarNode) and not node.style and _OTHER_BASE.fullmatch(node.value):
        raise _fault(node, f"{node.value} is ambiguous. Write a plain number, or quote it.")
    if isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _fault(key, "a key must be text")
            if node.flow_style and key.value[:1].isdigit() and value.value == "":
                raise _fault(key, f"it {comma}")  # {clip: 0,2} is read as the keys clip and 2
            if key.value in lines:
                raise _fault(key, f"{key.value} is already set on line {lines[key.value]}")
            lines[key.value] = key.start_mark.line + 1


def _fault(place: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)
