PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --editable

.PHONY: demo test test-quick lint api bench results

demo: .venv/.product
	$(BIN)/fedward demo

test: .venv/.development
	$(BIN)/pytest --numprocesses auto --dist worksteal

test-quick: .venv/.development
	$(BIN)/pytest --numprocesses auto --dist worksteal -m "not slow"

lint: .venv/.development
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/api.py --check

api: .venv/.development
	$(BIN)/python scripts/api.py

# For some rows only: make bench ROWS='rounds argus'
bench: .venv/.benchmarks
	$(BIN)/python -m benchmarks.speed $(ROWS)

results: .venv/.product
	$(BIN)/python scripts/results.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.product: pyproject.toml | $(BIN)/pip
	$(INSTALL) .
	touch $@

# pfl's pins stop at Python 3.12, so they are set aside. Its row checks that it still reaches the right model.
.venv/.benchmarks: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[bench]'
	$(BIN)/pip install --quiet --no-deps --ignore-requires-python 'pfl==0.6.*' 'dp-accounting==0.5.*'
	touch $@ .venv/.product

.venv/.development: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[dev]'
	touch $@ .venv/.product
