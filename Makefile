PYTHON ?= python3
BIN := .venv/bin
# pip compiles nothing here, so Python must keep what it compiles, or every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo gpu test test-all types suite setup sandbox browser

demo: .venv/.has-base
	$(BIN)/etude train quickstart

# Installs nothing, since a machine with a GPU may have no network. ARGS may name parts: see benchmarks/gpu.py.
gpu:
	PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu.py $(ARGS)

# pip and mypy each use one core, so each has company.
test:
	@$(MAKE) --no-print-directory -j2 .venv/.has-dev browser
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	@$(MAKE) --no-print-directory -j2 types suite

test-all: test
	$(BIN)/pytest -n 2 -m slow

types:
	$(BIN)/mypy

suite:
	$(BIN)/pytest -n 2 -m "not slow"

setup: .venv/.has-all sandbox

# Never asks for a password. Without bubblewrap, the tests that need it are skipped, and say so.
APT := $(if $(filter 0,$(shell id -u)),,sudo -n) apt-get -qq
sandbox:
	@command -v bwrap >/dev/null || ($(APT) update; $(APT) install -y bubblewrap) >/dev/null 2>&1 \
		|| echo "Could not install bubblewrap: see docs/sandbox.md."

browser: sandbox
	@command -v chromium >/dev/null || ($(APT) update; $(APT) install -y --no-install-recommends chromium) >/dev/null 2>&1 \
		|| echo "Could not install Chromium, so the tests that open the report are skipped."

.venv/.has-dev: EXTRAS := [dev,discovery,qlora,ray,mcp,textarena,verifiers]
# OpenEnv and reasoning-gym are slow to install, so their tests run only after `make setup`.
.venv/.has-all: EXTRAS := [dev,discovery,qlora,ray,mcp,textarena,verifiers,openenv,reasoning-gym,benchmarks]

.venv/.has-%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e ".$(EXTRAS)"
	touch $@
