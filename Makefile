PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo docs test lint install

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,tensorboard,wandb]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

docs: install
	$(BIN)/python scripts/reference

test: install
	$(BIN)/python -m compileall -q src  # once, and not in each process that a test starts
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports
