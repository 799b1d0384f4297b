"""The `device` fixture runs a test on each back end: Numba, and Triton on a GPU or else in its interpreter."""

import gc
import importlib.util
import os
import signal
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from embank.engine import lifetime
from embank.kernels import BACKENDS
from tests.support import interpreter
from tests.support.reference import ROOT
from tests.support.servers import RedisServer

# So that subprocesses find the package in a checkout where nothing is installed.
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT / "src"), str(ROOT)])
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# A shell starts background jobs with Ctrl-C ignored, and subprocesses would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "native: too large for Triton's interpreter, or about a real device")
    config.addinivalue_line("markers", "cuda: needs a GPU; `make gpu-check` runs these")
    config.addinivalue_line("markers", "long: `make test-long` runs it, and `make test` does not")
    config.addinivalue_line("markers", "long_in_interpreter: only its run in Triton's interpreter is `long`")


def pytest_collection_finish():
    # Each later garbage collection would otherwise walk every object of torch, Numba and Triton.
    gc.collect()
    gc.freeze()


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        backends = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
        if not metafunc.definition.get_closest_marker("native") and not torch.cuda.is_available():
            is_long = metafunc.definition.get_closest_marker("long_in_interpreter")
            backends[1] = pytest.param("interpreter", marks=[pytest.mark.long] if is_long else [])
        metafunc.parametrize("device", backends, indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_runtest_logfinish():
    # Or else a later test would commit the modules that this one has left open, to servers that are gone.
    if unclosed := lifetime._unclosed:
        unclosed.modules.clear()
        unclosed.kept.clear()


@pytest.fixture(autouse=True, scope="module")
def no_earlier_compilations():
    """All tests compile the same `forward`, and torch keeps only eight versions of a function."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@pytest.fixture
def device(request, monkeypatch):
    torch.manual_seed(0)
    if request.param != "interpreter":
        return torch.device(request.param)
    if not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    interpreter.speed_up()
    monkeypatch.setitem(BACKENDS, "cpu", BACKENDS["cuda"])
    return torch.device("cpu")


@pytest.fixture
def interpreted(device, request):
    """Whether `device` is Triton's interpreter, where a test has time for only a few small batches."""
    return request.node.callspec.params["device"] == "interpreter"


@pytest.fixture
def threads():
    """Sets PyTorch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def redis_server(tmp_path_factory):
    """A running server of the test's own."""
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    yield server
    server.kill()
