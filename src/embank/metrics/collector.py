"""`Collector`."""

import threading
import weakref
from importlib.util import find_spec
from typing import TYPE_CHECKING

from torch import nn

from embank.errors import ConfigError, UsageError
from embank.metrics.catalogue import HELP, PREFIX
from embank.metrics.readings import Subject, is_closed, readings
from embank.modules.lookup import LookupModule
from embank.serving import QuantizedBags
from embank.stream import Publisher, Replica

if TYPE_CHECKING:
    from prometheus_client import Metric

_DEFAULT_NAMES = {Publisher: "publisher", Replica: "replica", QuantizedBags: "quantized", LookupModule: "bags"}


class Collector:
    """For `prometheus_client.REGISTRY.register`. It reads its subjects at each scrape, and keeps none of them alive.

    Args:
        subjects: Each is a `Publisher`, one of embank's modules, or a model that holds some.
    """

    def __init__(self, *subjects: nn.Module | Publisher) -> None:
        if find_spec("prometheus_client") is None:
            raise ConfigError("metrics need prometheus-client. In a clone of embank, run: pip install '.[metrics]'")
        self._subjects: dict[str, weakref.ref[Subject]] = {}  # replaced whole, so that a scrape needs no lock
        self._adding = threading.Lock()
        for subject in subjects:
            self.add(subject)

    def add(self, subject: nn.Module | Publisher, name: str | None = None) -> None:
        """`name` is the label `source`, and comes before the paths of a model's modules.

        A name is free again once its subject is closed or gone.
        """
        found = _named(subject, name)
        with self._adding:
            alive = {source: ref for source, ref in self._subjects.items() if ref() is not None}
            for source, new in found.items():
                old = alive[source]() if source in alive else None
                if old is not None and old is not new and not is_closed(old):
                    raise ConfigError(f"this collector has a source {source!r} already: use add(subject, name=...)")
            self._subjects = alive | {source: weakref.ref(one) for source, one in found.items()}

    def describe(self) -> list["Metric"]:
        """All metrics without samples, so that a registry refuses a second collector."""
        return list(_families().values())

    def collect(self) -> list["Metric"]:
        families = _families()
        for source, reference in self._subjects.items():
            if (subject := reference()) is None:
                continue
            try:
                found = list(readings(subject))
            except UsageError:  # it was closed meanwhile
                continue
            if is_closed(subject):  # likewise, and then its counters may have been read as zeros
                continue
            for labels, values in found:
                for name, value in values.items():
                    if value is not None:
                        families[name].add_sample(PREFIX + name, {"source": source, **labels}, float(value))
        return [family for family in families.values() if family.samples]


def _families() -> dict[str, "Metric"]:
    from prometheus_client import Metric

    return {
        name: Metric(PREFIX + name.removesuffix("_total"), text, "counter" if name.endswith("_total") else "gauge")
        for name, text in HELP.items()
    }


def _named(subject: object, name: str | None) -> dict[str, Subject]:
    if not (name is None or (isinstance(name, str) and name)):
        raise ConfigError(f"a source's name must be text that is not empty, not {name!r}")
    if isinstance(subject, Subject):
        return {name or next(word for kind, word in _DEFAULT_NAMES.items() if isinstance(subject, kind)): subject}
    modules = subject.named_modules(prefix=name or "") if isinstance(subject, nn.Module) else ()
    if found := {path: module for path, module in modules if isinstance(module, Subject)}:
        return found
    raise ConfigError(f"expected a Publisher, a module of embank's or a model with one, not {type(subject).__name__}")
