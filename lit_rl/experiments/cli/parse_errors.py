"""The parser's nested reports, each as one line that names the key."""

import re

from lit_rl.experiments.keys import ALGORITHMS, keys_of, known_keys
from lit_rl.trainer.lightning_setup import REPLACED, SUPPORTED
from lit_rl.utils.errors import suggestion
from lit_rl.utils.sb3_names import sb3_hint

_UNKNOWN_KEY = re.compile(
    r"unrecognized arguments: -+(?P<flag>[^= \n]+)"
    r"|Option '(?P<option>.+)' is not accepted"
    r"|Group '(?P<group>.+)' does not accept option '(?P<member>.+)'"
)
_NOISE = re.compile(
    r"^(Parser key|Problem with|Does not|Subtypes|Errors|Given value type)|Not a valid subclass"
    r"|types expect|a class path|a dict with|NoneType|Expected a path|abc.Iterable|Namespace\("
)
_TYPE_NAMES = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}


def explain(error: Exception, is_off_policy: bool = False) -> str:
    report = str(error)
    path = re.findall(r'Parser key "(.+?)":', report)
    if unknown := _UNKNOWN_KEY.search(report):
        key = ".".join([*path, *filter(None, unknown.groups())]).replace("init_args.", "")
        if replacement := REPLACED.get(key.removeprefix("trainer.")):
            return f"{key} does not apply here. Use {replacement}."
        hint = sb3_hint(key, is_off_policy)
        is_ours = hint == f" Use {key}."  # the key exists, but for another algorithm
        return f"Unknown key {key}.{hint if hint and not is_ours else _nearest(key)}"
    lines = [line.strip(" -") for line in report.splitlines()]
    causes = [line for line in lines if line and not _NOISE.search(line)]
    cause = re.sub(
        r"a <class '(.+?)'>", lambda m: _TYPE_NAMES.get(m[1], f"a {m[1]}"), "; ".join(causes)
    )
    cause = cause.replace("a typing.Literal", "one of ")[:500]
    cause = cause.replace("a collections.abc.Sequence", "a list, such as [64,64]")
    return f"{'.'.join(path)}: {cause}" if path else cause


def _nearest(key: str) -> str:
    """Prefers a key of the same name in another group, such as `model.objective.clip`."""
    known = [*known_keys(), *(f"trainer.{name}" for name in SUPPORTED)]
    if key in known:
        owners = [x.__name__ for x in ALGORITHMS if key in keys_of(x, "model.")]
        return f" It belongs to another algorithm: {' or '.join(owners)}."
    endings = key.split(".")[-1], f"{key}.class_path"
    namesakes = [x for x in known if f".{x}".endswith(tuple(f".{end}" for end in endings))]
    return f" Did you mean {namesakes[0]}?" if namesakes else suggestion(key, known)
