"""Finding passwords and keys in the flags, so that no file and no message repeats them."""

import re
from typing import Any
from urllib.parse import unquote

HIDDEN = "***"
SHORTEST = 6  # characters. Hiding a shorter text wherever it occurs would garble messages.

_NAMES = r"(?:api)?key|token|secret|password|passwd|pass|credentials?|auth|authorization|signature|sig"
_SECRET_FLAG = re.compile(rf"(^|_)({_NAMES})$")
_PLAIN_FLAG = re.compile(r"(bos|eos|pad|unk|sep|cls|mask|start|stop|end)_token$|(answer|text|prompt|label)_key$")
_URL_LOGIN = re.compile(r"(?<=://)([^/\s]+)@")
_INSIDE_TEXT = [
    re.compile(rf"[?&](?:[\w-]*[_-])?(?:{_NAMES})=([^&\s\"']+)", re.IGNORECASE),  # a URL's query
    re.compile(r"[\"'][\w-]*(?:api[_-]?key|secret|password)[\"']: *[\"']([^\"']+)", re.IGNORECASE),  # JSON
    re.compile(r"\b(?:Bearer|Basic) ([\w.~+/=-]{8,})"),
    re.compile(r"\b(sk-[\w-]{16,}|hf_[A-Za-z0-9]{20,})"),
]
_known: set[str] = set()


def redacted(text: str) -> str:
    """Mask in the text every credential that `hidden` has seen."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN + "@" * secret.endswith("@"))
    return text


def hidden(value: Any, flag: str = "") -> Any:
    """Mask the credentials in a flag's value, or in any JSON value, and remember them for `redacted`."""
    if isinstance(value, dict):
        return {name: hidden(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [hidden(inner, flag) for inner in value]
    if not (value and isinstance(value, str)):
        return value
    is_secret = _SECRET_FLAG.search(flag) and not _PLAIN_FLAG.search(flag)
    found = [value] if is_secret else [secret for pattern in _INSIDE_TEXT for secret in pattern.findall(value)]
    for login in _URL_LOGIN.findall(value):
        password = login.partition(":")[2]
        found += [f"{login}@", password, unquote(password)]
    _known.update(secret for secret in found if len(secret) >= SHORTEST)
    return HIDDEN if is_secret else redacted(_URL_LOGIN.sub(f"{HIDDEN}@", value))
