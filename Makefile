# Each target makes its own virtual environment. PYTHON, VENV and JAX choose another.
PYTHON ?= python3
VENV ?= .venv
JAX ?=

BIN := $(VENV)/bin
PINS := $(if $(JAX),jax==$(JAX) jaxlib==$(JAX) "jax-cuda13-plugin==$(JAX); sys_platform == 'linux'")

.PHONY: demo test lint benchmark

demo: $(VENV)/has-examples$(JAX)
	$(BIN)/python examples/demo.py

test: $(VENV)/has-test$(JAX)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 $(ARGS)

lint: $(VENV)/has-lint$(JAX)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/has-baselines$(JAX)
	$(BIN)/python benchmarks/cpu.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%$(JAX): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]" $(PINS)
	touch $@
