# Each target creates .venv when it has to. To choose its Python: make demo PYTHON=python3.12
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --prefer-binary --constraint .venv/pins.txt --editable
IS_RECENT := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
DESCRIBE := -c 'import platform as p; print("Python %s on %s" % (p.python_version(), p.platform()))'
OTHER_PYTHON := name another Python, as in: make $(MAKECMDGOALS) PYTHON=python3.12

.PHONY: demo board test lint docs figures extras bench cuda-check gpu-check

demo: .venv/installed
	$(BIN)/torchonline demo

board: .venv/installed
	$(BIN)/torchonline board

# Two workers share the cores, so idle threads must not spin.
test: .venv/installed-dev
	OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# A broken link or anchor, or a page that the README does not list, is an error.
docs: .venv/installed-docs
	rm -rf build/site
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/site
	@echo "The manual is in build/site/index.html"

figures: .venv/installed
	$(BIN)/python -m experiments.all_figures

extras: .venv/installed-experiments
	$(BIN)/python -m experiments.all_figures --extras

bench: .venv/installed-bench
	$(BIN)/python -m experiments.benchmarks

# Runs the fused kernel's PTX on the CPU. That takes a C compiler and NVIDIA's assembler, but no GPU.
cuda-check: .venv/installed-dev .venv/installed-cuda-check
	OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest tests/gpu --emulated --numprocesses 2 --dist worksteal

# Fails without a GPU. Its last lines are a report.
gpu-check: .venv/installed-dev .venv/installed-cuda
	$(BIN)/python -m pytest tests/gpu

# A .venv is made afresh if its Python is too old, or if make began it and the install failed.
# One that you made yourself is kept.
.venv/installed: pyproject.toml constraints.txt
	@if [ -e .venv/unfinished ] || ! $(BIN)/python $(IS_RECENT) 2>/dev/null; then \
	  $(PYTHON) $(IS_RECENT) || { \
	    echo "torchonline needs Python 3.11 or later, and $(PYTHON) is $$($(PYTHON) $(DESCRIBE));" \
	      "$(OTHER_PYTHON)" >&2; exit 1; }; \
	  rm -rf .venv && mkdir .venv && touch .venv/unfinished && $(PYTHON) -m venv .venv; \
	fi
	@echo "Installing into .venv; the first time takes a few minutes."
	@cp constraints.txt .venv/pins.txt
	@$(INSTALL) . 2>.venv/pinned.log || { \
	  echo "The versions in constraints.txt cannot be installed here (see .venv/pinned.log);" \
	    "trying the newest that can."; \
	  : >.venv/pins.txt; $(INSTALL) .; } || { \
	  echo "The install failed. If pip found no matching torch, PyTorch has no recent build for" \
	    "$$($(BIN)/python $(DESCRIBE)). Intel Macs have none; elsewhere," \
	    "$(OTHER_PYTHON)" >&2; exit 1; }
	@rm -f .venv/unfinished
	@touch $@

.venv/installed-%: .venv/installed
	$(INSTALL) ".[$*]"
	@touch $@
