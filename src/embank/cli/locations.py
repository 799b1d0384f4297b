"""A folder or a Redis server, as a user names one. No message repeats the text, which may hold a password."""

import re
from pathlib import Path

from embank.errors import ConfigError
from embank.stores import Redis

_URL = re.compile(r"(rediss?|unix)://")
_MISTYPED_URL = re.compile(r"(?![a-z]:\\)[^/]*:|.*://|(rediss?|unix)//", re.IGNORECASE)


def location(text: str, option: str) -> Path | Redis:
    if _URL.match(text):
        return Redis(text)
    if not text or _MISTYPED_URL.match(text):
        raise ConfigError(
            f"{option} must be a folder, or a URL that starts with redis://, rediss:// or unix://. "
            "Put ./ before a folder whose name has a colon"
        )
    return Path(text)
