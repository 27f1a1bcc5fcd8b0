PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint install

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,tensorboard,wandb]'
	touch $@

demo: install
	run=runs/demo-$$(date +%Y%m%d-%H%M%S) && \
	$(BIN)/smallforge train --dataset python-docs --max-minutes 1 --output-dir $$run && \
	$(BIN)/smallforge generate $$run --prompt "A function" --max-new-tokens 150 --seed 0

test: install
	$(BIN)/pytest -n 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports
