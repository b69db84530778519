PYTHON ?= python3
VENV ?= .venv
PEERS_VENV ?= .venv-peers
ARGS ?=

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test test-slow test-core compile-gpu fuzz lint docs bench experiments install peers

demo: install
	$(BIN)/python -m experiments.demo

PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --dist worksteal

test: install
	$(PYTEST) -m "not slow and not optimized" --quick-compile $(ARGS)

test-slow: install
	$(PYTEST) -m optimized $(ARGS)
	$(PYTEST) -m "slow and not optimized" --quick-compile $(ARGS)

STRICT := JAX_NUMPY_RANK_PROMOTION=raise JAX_NUMPY_DTYPE_PROMOTION=strict

test-core: install
	$(STRICT) JAXLOGIT_COMPILE_MODE=never $(PYTEST) -m core --quick-compile $(ARGS)
	$(STRICT) JAXLOGIT_COMPILE_MODE=always $(PYTEST) -m core --quick-compile $(ARGS)

# XLA's CUDA plug-in is kept out of the environment, where JAX would look for a card at every start.
CUDA := $(VENV)/cuda-plugin

compile-gpu: $(CUDA)/.installed
	JAX_PLATFORMS=cpu PYTHONPATH=$(CUDA) $(PYTEST) -rP --show-capture stdout tests/compile_for_gpu.py $(ARGS)

$(CUDA)/.installed: $(INSTALLED)
	version=$$($(BIN)/python -c "import jaxlib; print(jaxlib.__version__)") && \
	$(BIN)/python -m pip install --quiet --upgrade --target $(CUDA) \
		jax-cuda12-pjrt==$$version jax-cuda12-plugin==$$version nvidia-cuda-nvcc-cu12
	touch $@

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
