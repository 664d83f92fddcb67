# Each target but gpu sets up its own virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := -m pytest -n 2 --dist loadfile

.PHONY: demo test lint test-torch gpu

demo: $(VENV)/.base
	$(BIN)/mhc-compile demo

test: $(VENV)/.test
	$(BIN)/python $(PYTEST)

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests on one release of torch, in an environment of its own: make test-torch TORCH=2.11.0
test-torch:
	$(if $(TORCH),,$(error Name a release, as in: make test-torch TORCH=2.11.0))
	$(PYTHON) -m venv .venv-$(TORCH)
	.venv-$(TORCH)/bin/pip install --quiet "torch==$(TORCH)" --editable ".[test]"
	.venv-$(TORCH)/bin/python $(PYTEST)

# Offline, with the Python that has your CUDA build of torch. Without a GPU: make gpu FLAGS=--toy
gpu:
	$(PYTHON) -m benchmarks.gpu $(FLAGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet $(INSTALL_FLAGS) --editable ".[$(subst .,,$(@F))]"
	touch $@
