# Each target but gpu sets up its own virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := -m pytest -n 2 --dist loadfile

.PHONY: demo test test-gpu lint test-torch test-oldest test-libraries gpu

demo: $(VENV)/.base
	$(BIN)/mhc-compile demo

test: $(VENV)/.test
	$(BIN)/python $(PYTEST)

# The GPU tests on two simulated H100s, in a process of their own. With the slow ones: make test-gpu MARKS=
MARKS ?= not slow
test-gpu: $(VENV)/.test
	$(BIN)/python -m pytest -p simulator.plugin -rs -m "$(MARKS)" $(FLAGS) tests/gpu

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

# The saving tests on the oldest releases of the other libraries.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --editable ".[test,oldest]"
	.venv-oldest/bin/python $(PYTEST) tests/checkpoint \
		$(foreach name,adapters libraries patches routes torch,tests/integrations/test_$(name).py)

# The tests that need TRL, DeepSpeed, torchtitan or lm-eval. DeepSpeed's build imports torch, so that comes first.
test-libraries:
	$(PYTHON) -m venv .venv-libraries
	.venv-libraries/bin/pip install --quiet --editable ".[test]"
	DS_BUILD_OPS=0 .venv-libraries/bin/pip install --quiet --editable ".[test,libraries]"
	.venv-libraries/bin/python -m pytest tests/heavy

# Offline, with the Python that has your CUDA build of torch. Without a GPU: make gpu FLAGS=--toy
# On the simulator: python -m simulator benchmarks.gpu --toy --minutes 30
gpu:
	$(PYTHON) -m benchmarks.gpu $(FLAGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/pip install --quiet $(INSTALL_FLAGS) --editable ".[$(subst .,,$(@F))]"
	touch $@
