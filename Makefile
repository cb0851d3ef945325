# Each target sets up what it needs in $(VENV). See docs/contributing.md.
PYTHON ?= python3
VENV ?= .venv
# A version of Dask to use in place of the newest.
DASK ?=
# An environment with petsc4py, SciPy and mpiexec, which micromamba makes if need be.
PETSC ?= .venv-petsc
# For bench-loops and bench-chains. Two nodes are network namespaces, which take Linux.
NODES ?= 1 2
BIN = $(VENV)/bin
PINS = $(if $(DASK),dask==$(DASK) distributed==$(DASK))
FOLDER = $(if $(MATRICES),--matrices "$(MATRICES)")
# Each process of tests has clusters of its own, so more than a few gain nothing.
PYTEST = $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-slow test-gpuless test-lowest gpu-check lint wheel-check
.PHONY: bench bench-all bench-chains bench-loops bench-solvers bench-nodes bench-release bench-traffic
.PHONY: bench-gpu-host bench-gpu-scaling
.PHONY: bench-cells bench-cures bench-graphs bench-multigrid bench-nearest
.PHONY: bench-arrays bench-learning bench-ooc bench-reading bench-workflows chaos

demo: $(VENV)/.base$(DASK)
	$(BIN)/python examples/demo.py $(ARGS)

test: $(VENV)/.test$(DASK)
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.test$(DASK)
	$(PYTEST) -m slow $(ARGS)

# Both tiers, with the tools that check the GPU path without a GPU. These pin Dask.
test-gpuless: $(VENV)/.test$(DASK) $(VENV)/.gpuless$(DASK)
	$(PYTEST) --no-missing-tools $(ARGS)

# The quick tier, with the lowest versions that pyproject.toml allows.
test-lowest: .venv-lowest/.lowest
	$(PYTEST:$(BIN)/%=.venv-lowest/bin/%) -m "not slow" \
		--ignore dask_distspmm/runtime/spmd/tensors.py $(ARGS)

.venv-lowest/.lowest: pyproject.toml .ci/lowest.py
	$(PYTHON) -m venv $(@D)
	$(PYTHON) .ci/lowest.py >$(@D)/lowest.txt
	$(@D)/bin/python -m pip install -q -e ".[test-base]" -c $(@D)/lowest.txt
	touch $@

# Uses the Python that has your CuPy, and installs nothing.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(FOLDER) $(ARGS)

lint: $(VENV)/.lint$(DASK)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench$(DASK)
	$(BIN)/python -m benchmarks $(FOLDER) $(ARGS)

bench-arrays bench-graphs bench-learning bench-nearest bench-nodes bench-release bench-solvers bench-traffic: bench-%: $(VENV)/.bench$(DASK)
	$(BIN)/python -m benchmarks.$* $(FOLDER) $(ARGS)

# On the tests' stand-in for CuPy, which takes g++.
bench-gpu-host: $(VENV)/.base$(DASK)
	PYTHONPATH=tests/double $(BIN)/python -m benchmarks.gpu_host

bench-gpu-scaling: $(VENV)/.base$(DASK)
	$(BIN)/python -m benchmarks.gpu_scaling $(ARGS)

bench-loops: $(VENV)/.bench$(DASK) $(PETSC)/bin/mpiexec
	for nodes in $(NODES); do \
		$(BIN)/python -m benchmarks.loops --petsc "$(PETSC)" --nodes $$nodes $(FOLDER) $(ARGS) || exit; \
	done

bench-all bench-multigrid: bench-%: $(VENV)/.bench$(DASK) $(PETSC)/bin/mpiexec
	$(BIN)/python -m benchmarks.$* --petsc "$(PETSC)" $(FOLDER) $(ARGS)

bench-chains: $(VENV)/.bench$(DASK)
	for nodes in $(NODES); do \
		$(BIN)/python -m benchmarks.chains --nodes $$nodes $(FOLDER) $(ARGS) || exit; \
	done

$(PETSC)/bin/mpiexec:
	micromamba create -qy -p "$(abspath $(PETSC))" -c conda-forge \
		python=3.11 petsc4py "petsc=*=real*" mpich scipy

bench-cells bench-cures bench-ooc bench-reading bench-workflows: bench-%: $(VENV)/.bench$(DASK)
	$(BIN)/python -m benchmarks.$* $(ARGS)

chaos: $(VENV)/.base$(DASK)
	$(BIN)/python -m benchmarks.chaos $(ARGS)

wheel-check: $(VENV)/.base$(DASK)
	$(BIN)/python .ci/check_wheel.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base$(DASK): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[dashboard]" $(PINS)
	touch $@

$(addsuffix $(DASK),$(VENV)/.test $(VENV)/.advice $(VENV)/.gpuless $(VENV)/.lint $(VENV)/.bench): $(VENV)/.%$(DASK): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]" $(PINS)
	touch $@
