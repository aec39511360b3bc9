# Each target installs what it needs into .venv on first use, and again when pyproject.toml changes.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all lint docs bench test-gpu bench-gpu

demo: $(VENV)/.has-library
	$(BIN)/python -m deltaprop demo

test: $(VENV)/.has-dev
	$(BIN)/python -m pytest --numprocesses auto --dist loadfile $(ARGS)

test-all: $(VENV)/.has-dev-torch
	$(MAKE) test

lint: $(VENV)/.has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.has-docs
	$(BIN)/zensical build --strict --clean

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

ifeq ($(shell command -v nvidia-smi),)
test-gpu bench-gpu:
	@echo "$@ is skipped: it needs an NVIDIA GPU, and there is no nvidia-smi here."
else
test-gpu: $(VENV)/.has-dev $(VENV)/.has-cuda
	$(BIN)/python -m pytest --gpu tests/backends -k cuda $(ARGS)

bench-gpu: $(VENV)/.has-bench-gpu
	$(BIN)/python -m benchmarks gpu $(ARGS)
endif

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-library: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@ $(VENV)/.has-library
