PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test setup

demo: .venv/.has-base
	$(BIN)/etude train quickstart

test: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/pytest -n 2

setup: .venv/.has-all

.venv/.has-dev: EXTRAS := [dev]
.venv/.has-all: EXTRAS := [dev,benchmarks]

.venv/.has-%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".$(EXTRAS)"
	touch $@
