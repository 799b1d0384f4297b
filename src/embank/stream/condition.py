"""A condition for a lock that the main thread takes at every step, where Ctrl-C is bound to land some day."""

import threading
from operator import attrgetter


class Condition(threading.Condition):
    """`with` calls the lock's own methods. Python runs signal handlers inside the wrappers that the base class has for
    them, so a `KeyboardInterrupt` there would leave the lock held, and every other thread stuck.
    """

    def __init__(self) -> None:
        self._own = threading.RLock()
        super().__init__(self._own)

    __enter__ = property(attrgetter("_own.__enter__"))
    __exit__ = property(attrgetter("_own.__exit__"))
