# Each target sets up what it needs in $(VENV). See docs/contributing.md.
PYTHON ?= python3
VENV ?= .venv
# A version of Dask to use in place of the newest.
DASK ?=
BIN = $(VENV)/bin
PINS = $(if $(DASK),dask==$(DASK) distributed==$(DASK))

.PHONY: demo test test-gpuless gpu-check lint bench wheel-check

demo: $(VENV)/.base$(DASK)
	$(BIN)/python examples/demo.py

test: $(VENV)/.test$(DASK)
	$(BIN)/python -m pytest -q $(ARGS)

# The same, with the tools that check the GPU path without a GPU. These pin Dask.
test-gpuless: $(VENV)/.test$(DASK) $(VENV)/.gpuless$(DASK)
	$(BIN)/python -m pytest -q --no-missing-tools $(ARGS)

# Uses the Python that has your CuPy, and installs nothing.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(if $(MATRICES),--matrices "$(MATRICES)") $(ARGS)

lint: $(VENV)/.lint$(DASK)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench$(DASK)
	$(BIN)/python -m benchmarks $(if $(MATRICES),--matrices "$(MATRICES)") $(ARGS)

wheel-check: $(VENV)/.base$(DASK)
	$(BIN)/python .ci/check_wheel.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base$(DASK): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e . $(PINS)
	touch $@

$(addsuffix $(DASK),$(VENV)/.test $(VENV)/.gpuless $(VENV)/.lint $(VENV)/.bench): $(VENV)/.%$(DASK): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]" $(PINS)
	touch $@
