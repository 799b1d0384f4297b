PYTHON ?= python3
BIN := .venv/bin
# Python compiles the few modules that are used at their first import, and keeps them for the tests' many processes.
INSTALL := $(BIN)/pip install --quiet --no-compile
# Idle OpenMP threads would spin on the other worker's core.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -n 2 --durations=25
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long lint benchmarks gpu-check install-check redis-server

demo: .venv/runs
	$(BIN)/embank demo

# Every feature, in under 5 minutes on two cores.
test: redis-server .venv/tests
	$(PYTEST) -m "not long"

# The rest: killed processes, huge tables, the examples, published models, and more compile targets.
test-long: redis-server .venv/long
	$(PYTEST) -m long

lint: .venv/tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

benchmarks: .venv/tests
	$(BIN)/python -m benchmarks.cpu --seeds 1000 1016
	THP_MEM_ALLOC_ENABLE=1 $(BIN)/python -m benchmarks.cpu --seeds 1000 1016
	THP_MEM_ALLOC_ENABLE=1 $(BIN)/python -m benchmarks.dlrm
	$(BIN)/python -m benchmarks.optimizers
	$(BIN)/python -m benchmarks.convert
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.checkpoint
	$(BIN)/python -m benchmarks.changing
	$(BIN)/python -m benchmarks.stores
	$(BIN)/python -m benchmarks.cache
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.offloaded
	$(BIN)/python -m benchmarks.topk
	$(BIN)/python -m benchmarks.pretrained
	$(BIN)/python -m benchmarks.stream
	$(BIN)/python -m benchmarks.command
	$(BIN)/python -m benchmarks.ids
	$(BIN)/python -m benchmarks.sharded
	$(BIN)/python -m benchmarks.replicated
	$(BIN)/python -m benchmarks.entry_points
	$(BIN)/python -m benchmarks.compat
	$(BIN)/python -m benchmarks.endurance

redis-server:
	@command -v redis-server >/dev/null || { \
		echo "The tests need redis-server: sudo apt-get install redis-server, or brew install redis"; exit 1; }

# It downloads two releases of torch, and needs about 10 GB of disk.
install-check:
	$(PYTHON) install_check.py

# Uses the Python that is there, since a GPU machine brings its own torch.
gpu-check:
	$(PYTHON) gpu_check.py

.venv/runs: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) -r requirements.txt --editable .
	touch $@

# TorchRec would pull in FBGEMM's CUDA build. A CUDA build of torch brings its own Triton; a CPU build does not.
.venv/tests: .venv/runs requirements-dev.txt
	$(INSTALL) -r requirements-dev.txt
	$(INSTALL) --no-deps torchrec==1.8.0
	[ "$$(uname)" != Linux ] || $(BIN)/pip show --quiet triton 2>/dev/null || $(INSTALL) triton==3.6.0
	touch $@

.venv/long: .venv/tests requirements-long.txt
	$(INSTALL) --no-deps -r requirements-long.txt
	touch $@
