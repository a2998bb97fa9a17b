"""Keep the passwords in camera addresses out of everything that is shown."""

import re
from urllib.parse import quote, unquote

_ADDRESS = re.compile(r"\w\w:/| ! |^gst:")
# People paste passwords unescaped, so one runs to the last "@". A Path keeps one slash of two,
# and the protocol may have been forgotten.
_LOGIN = re.compile(
    r"(\w\w:/+[^:/\[]*:|^(?!gst:)(?:\w+//?)?[a-zA-Z]\w+:(?![/ ]))(.*)(?=@)", re.DOTALL
)
# In a query, in a path as some cameras have it, or as a GStreamer property.
_FIELD = re.compile(
    r"((?:pas|pass|passwd|password|passphrase|pwd?|token|secret|auth|key)\s*=\s*)"
    r"""("[^"]*"|'[^']*'|[^&\s]+)""",
    re.IGNORECASE,
)


def redact(source: object) -> str:
    """A source as typed, with *** for any password. A file's name is left as it is."""
    text = _LOGIN.sub(r"\1***", str(source))
    return _FIELD.sub(r"\1***", text) if _ADDRESS.search(text) else text


def scrub(message: str, source: str) -> str:
    """Another program's message about `source`, less every piece of its passwords."""
    secrets = " ".join(m[2] for pattern in (_LOGIN, _FIELD) for m in pattern.finditer(source))
    words = set(re.findall(r"\w+", f"{secrets} {unquote(secrets)}"))
    return re.sub(r"\w+", lambda word: "***" if word[0] in words else word[0], message)


def has_two_hosts(url: str) -> bool:
    """Whether an "@" may be the password's or the path's, as in user:a@b/c@d."""
    login = _LOGIN.search(url)
    return bool(login and re.match(r"[^/?#]*@[^#]*[/?][^#]*$", login[2]))


def escaped(url: str) -> str:
    """Percent-encode a password with a "/", "?" or "#", which would be read as the host's end."""
    login = _LOGIN.search(url)
    # What follows the colon may also be a port and a path, or a password that needs nothing.
    if login is None or re.match(r"\d+[/?]|[^/?#]*$", login[2]):
        return url
    return url[: login.start(2)] + quote(unquote(login[2]), safe="") + url[login.end(2) :]
