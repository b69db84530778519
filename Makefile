PYTHON ?= python3
VENV ?= .venv
PEERS_VENV ?= .venv-peers
ARGS ?=

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test test-core fuzz lint docs bench experiments install peers

demo: install
	$(BIN)/python -m experiments.demo

PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --dist loadfile

test: install
	$(PYTEST) -m optimized --dist load $(ARGS)
	$(PYTEST) -m "not optimized" --quick-compile $(ARGS)

STRICT := JAX_NUMPY_RANK_PROMOTION=raise JAX_NUMPY_DTYPE_PROMOTION=strict

test-core: install
	$(STRICT) $(PYTEST) -m core --quick-compile $(ARGS)

fuzz: install
	OPENBLAS_NUM_THREADS=1 PYTHONPATH=tests $(BIN)/python -m fuzz $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: install
	$(BIN)/mkdocs build --strict

# On a GPU, first: $(BIN)/pip install --editable ".[cuda]" torch
bench: install
	$(BIN)/python -m experiments.bench --peers-python $(PEERS_VENV)/bin/python $(ARGS)

experiments: install
	$(BIN)/python -m experiments.run_all $(ARGS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[test,lint,docs,experiments]"
	touch $@

# Optional, for `make bench`: glmnet and adelie need Python 3.11 and a NumPy that JAX refuses.
peers: $(PEERS_VENV)/.installed

$(PEERS_VENV)/.installed: experiments/bench/peers/requirements.txt
	test -x $(PEERS_VENV)/bin/pip || $(PYTHON) -m venv $(PEERS_VENV)
	$(PEERS_VENV)/bin/python -m pip install --quiet --requirement $<
	touch $@
