"""A folder or a Redis server, as a user names one. No message repeats a URL, which may hold a password."""

import re
from pathlib import Path

from embank.errors import ConfigError
from embank.stores import Redis

_URL = re.compile(r"(rediss?|unix)://")
_MISTYPED_URL = re.compile(r"(?![a-z]:\\)[^/]*:|.*://|(rediss?|unix)//", re.IGNORECASE)
_SCHEME = re.compile(r"\w{2,}:/")  # what a Path leaves of "://"


def location(text: str, option: str) -> Path | Redis:
    if _URL.match(text):
        return Redis(text)
    if not text or _MISTYPED_URL.match(text):
        raise ConfigError(
            f"{option} must be a folder, or a URL that starts with redis://, rediss:// or unix://. "
            "Put ./ before a folder whose name has a colon"
        )
    return folder(Path(text), option)


def folder(path: Path, option: str) -> Path:
    """It need not exist yet. But a URL would become a local folder such as `s3:`, where nobody would look."""
    if _SCHEME.match(path.as_posix()):
        raise ConfigError(f"{option} must be a local folder, not a URL")
    if path.is_file():
        raise ConfigError(f"{option} must be a folder, but {path} is a file")
    return path
