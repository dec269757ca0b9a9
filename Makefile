# Each target creates .venv when it has to, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo board test lint figures extras bench cuda-check gpu-check

demo: .venv/installed
	$(BIN)/torchonline demo

board: .venv/installed
	$(BIN)/torchonline board

test: .venv/installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

figures: .venv/installed
	$(BIN)/python -m experiments.all_figures

extras: .venv/installed-experiments
	$(BIN)/python -m experiments.all_figures --extras

bench: .venv/installed-benchmarks
	$(BIN)/python -m experiments.benchmarks

# Compiles the fused kernel for a GPU, which takes NVIDIA's assembler but no device.
cuda-check: .venv/installed-dev .venv/installed-cuda-check
	$(BIN)/python -m pytest tests/compiler/test_ptx.py

gpu-check: .venv/installed-dev .venv/installed-cuda
	$(BIN)/python -m pytest -m cuda -rs
	$(BIN)/python experiments/benchmarks/gpu_speed.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) .
	@touch $@

.venv/installed-%: .venv/installed
	$(INSTALL) ".[$*]"
	@touch $@
