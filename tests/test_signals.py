import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from embank._util.threads import holding_all, signals_deferred


@pytest.fixture
def alarm():
    """A second signal whose handler raises."""

    def handler(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGALRM, handler)
    yield handler
    signal.signal(signal.SIGALRM, before)


def test_every_handler_runs_after_the_outermost_context(alarm):
    done = []
    with pytest.raises(TimeoutError) as caught, signals_deferred():
        with signals_deferred():
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGALRM)
        done.append(True)
    assert done and isinstance(caught.value.__context__, KeyboardInterrupt)


def test_a_signal_at_any_line_comes_before_or_after_the_work_and_leaves_the_handlers_as_they_were(alarm):
    def work():
        with signals_deferred():
            done.append(1)
            done.append(2)

    def trace(frame, event, _):
        if event in ("line", "call") and next(lines) == 0:
            signal.raise_signal(signal.SIGINT)
        return trace

    for line in itertools.count():
        done, lines, tracer = [], itertools.count(-line), sys.gettrace()
        try:
            sys.settrace(trace)
            work()
        except KeyboardInterrupt:
            pass
        else:
            break
        finally:
            sys.settrace(tracer)
        assert done in ([], [1, 2])
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert signal.getsignal(signal.SIGALRM) is alarm
    assert next(lines) == 0 and line > 20  # no signal was swallowed


def test_other_threads_have_nothing_to_defer():
    def work():
        with signals_deferred():
            return signal.getsignal(signal.SIGINT)

    with ThreadPoolExecutor() as pool:
        assert pool.submit(work).result() is signal.default_int_handler


def test_only_the_first_of_the_chosen_signals_can_be_deferred(alarm):
    deferral = signals_deferred([signal.SIGINT], only_first=True)
    with deferral:
        with pytest.raises(TimeoutError):
            signal.raise_signal(signal.SIGALRM)
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        assert list(deferral.pending) == [signal.SIGINT]
        deferral.pending.clear()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_holding_all_holds_no_lock_while_it_waits_for_another():
    first, second, order = threading.RLock(), threading.RLock(), []

    def take_both():
        with holding_all([first, second]):
            order.append("both")

    with second:
        (thread := threading.Thread(target=take_both, daemon=True)).start()
        thread.join(0.2)
        assert first.acquire(timeout=10)
        order.append("reversed")
        first.release()
    thread.join(10)
    assert order == ["reversed", "both"]
