"""Telling passwords, keys and tokens from other settings, so that no file or logger gets them."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

_HIDDEN = "***"
# These match the end of a name, in snake case.
_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|passcode|secret|token|apikey|credential|authorization|cookie"
    r"|(^|_)(auth|bearer|jwt|pwd?)"
    r"|(api|access|secret|private|licen[cs]e|auth|account|app|client|signing|subscription)_?key)"
    r"s?(_?(id|text|value|\d+))?$"
)
# These leave no doubt at the start of a name either, unless the rest says where to find it.
_QUALIFIED_NAME = re.compile(
    r"(^|_)(password|api_?key|secret_key|access_token)_"
    r"(?!.*(file|path|dir|env|var|name|header|field|type|url))"
)
_FLAG = re.compile(r"--?[\w-]+")  # in a command line, it names the next word
_VOCABULARY = re.compile(r"<.*>|\[.*\]")  # a token such as <pad>
# As in robot0_eye_in_hand, Close, EURUSD and AdjClose.
_WORDS = re.compile(r"([-_./ ]?([A-Z]?[a-z]{1,15}+\d{0,3}+(?![a-z\d])))+|[A-Z]{1,7}|.{,5}")
_USER_IN_URL = re.compile(r"((?<=://)([^/\s:]*:(?!\d+/)\S+|[^/\s]+)|^[\w.-]+:[^/\s]+)(?=@)")
# In a query or a connection string.
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]+)=('[^']+'|"[^"]+"|[^&;\s]+)""")


def public_part(name: Any, value: Any) -> str | None:
    """If the value is a secret or has one in it, what may be shown of it; or else None."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if not isinstance(value, str):
        is_pin = type(value) is int and "passw" in str(name).lower()
        return _HIDDEN if _names_a_secret(name) and (is_pin or _holds_text(value)) else None
    if _VOCABULARY.fullmatch(value) and "token" in str(name):
        return None
    if value and (_names_a_secret(name) or _is_a_key(name, value)):
        return _HIDDEN
    shown = _ASSIGNMENT.sub(_hide_assignment, _USER_IN_URL.sub(_HIDDEN, value))
    return None if shown == value else shown


def named_items(items: Sequence[Any]) -> Iterator[tuple[str | None, Any]]:
    """Each item, with the flag before it if the list is a command line."""
    for before, item in zip([None, *items], items, strict=False):
        is_flag = isinstance(before, str) and _FLAG.fullmatch(before)
        yield (before if is_flag else None), item


def without_secrets(settings: Any) -> Any:
    """A copy of plain data that lacks the entries which are secret."""
    if isinstance(settings, dict):
        kept = {key: x for key, x in settings.items() if public_part(key, x) is None}
        return {key: without_secrets(x) for key, x in kept.items()}
    if type(settings) in (list, tuple):
        items = (x for name, x in named_items(settings) if public_part(name, x) is None)
        return type(settings)(map(without_secrets, items))
    return settings


def masked(value: Any, name: Any = None) -> Any:
    """A copy of plain data with `***` for each secret, whether given or recorded by a hash."""
    if isinstance(value, dict) and {"<object>", "public"} <= value.keys():
        return value["public"]
    if (public := public_part(name, value)) is not None:
        return public
    if isinstance(value, dict):
        return {key: masked(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item, flag) for flag, item in named_items(value)]
    return value


def _holds_text(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | bytes)


def _snake_case(name: Any) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", str(name)).lower()


def _names_a_secret(name: Any) -> bool:
    name = _snake_case(name)
    found = _SECRET_NAME.search(name) or _QUALIFIED_NAME.search(name) or name.endswith("_pass")
    return name != "tokens" and bool(found)


def _is_a_key(name: Any, text: str) -> bool:
    """`key` also names a part of a dict, as in `obs_key`, so there the value decides."""
    return bool(re.search("(^|_)key$", _snake_case(name))) and not _WORDS.fullmatch(text)


def _hide_assignment(match: re.Match[str]) -> str:
    name, is_in_query = match[1], match.string.endswith(("?", "&"), 0, match.start())
    is_signature = is_in_query and name.lower().endswith(("key", "sig", "signature"))
    return f"{name}={_HIDDEN}" if _names_a_secret(name) or is_signature else match[0]
