"""How much memory Linux has for this process."""

import contextlib
import re
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
# For each version of control groups: the controller, its folder, and the names of limit, use and reclaimable bytes.
_VERSIONS = (
    ("", _CGROUPS, "memory.max", "memory.current", "inactive_file"),
    ("memory", _CGROUPS / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def memory_limits() -> tuple[int, int]:
    """The bytes in all, and those still available, within the limits of the machine and of its control groups."""
    try:
        machine, groups = Path("/proc/meminfo").read_text(), Path("/proc/self/cgroup").read_text()
    except OSError:
        return 0, 0
    limits = [(1024 * _number("MemTotal", machine), 1024 * _number("MemAvailable", machine))]
    for controller, root, limit, used, reclaimable in _VERSIONS:
        for own in re.findall(rf"^\d+:{controller}:/(.*)", groups, re.MULTILINE):
            for folder in (root / path for path in (Path(own), *Path(own).parents)):
                with contextlib.suppress(OSError, ValueError):  # it has no limit, or lies outside the container
                    total, taken = (int((folder / name).read_text()) for name in (limit, used))
                    limits.append((total, total - taken + _number(reclaimable, (folder / "memory.stat").read_text())))
    return min(total for total, _ in limits), min(available for _, available in limits)


def _number(name: str, text: str) -> int:
    found = re.search(rf"^{name}:? +(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0
