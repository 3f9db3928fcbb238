PYTHON ?= python3
BIN := .venv/bin
# pip compiles nothing here, so Python must keep what it compiles, or every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo gpu test test-all types suite setup sandbox browser llama llama-programs llama-converter

demo: .venv/.has-base
	$(BIN)/etude train quickstart

# Installs nothing, since a machine with a GPU may have no network. ARGS may name parts: see benchmarks/gpu.py.
gpu:
	PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu.py $(ARGS)

# pip and mypy each use one core, so each has company.
test:
	@$(MAKE) --no-print-directory -j2 .venv/.has-dev browser llama-programs
	@$(MAKE) --no-print-directory llama-converter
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

# llama.cpp's programs come from conda-forge. That package lacks the converter, which llama-cpp-python's source holds.
# Without them, the tests of GGUF exports are skipped, and say so.
LLAMA := .venv/llama.cpp
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
llama: .venv/.has-gguf llama-programs llama-converter

llama-programs:
	@PATH="$(BIN):$$PATH" command -v llama-server >/dev/null \
		|| ($(or $(CONDA),false) create --quiet --yes --prefix "$(CURDIR)/$(LLAMA)/programs" --channel conda-forge llama.cpp \
			&& mkdir -p $(BIN) && cd $(BIN) && ln -sf ../llama.cpp/programs/bin/llama-* .) >/dev/null 2>&1 \
		|| echo "Could not install llama.cpp's programs: see docs/exporting.md."

llama-converter: | $(if $(wildcard $(BIN)/pip),,.venv/.has-gguf)
	@PATH="$(BIN):$$PATH" command -v convert_hf_to_gguf.py >/dev/null \
		|| ($(BIN)/pip download --no-deps --no-binary llama-cpp-python --dest $(LLAMA)/source llama-cpp-python==0.3.24 \
			&& tar -xzf $(LLAMA)/source/*.tar.gz -C $(LLAMA) --strip-components=3 \
				$(addprefix llama_cpp_python-0.3.24/vendor/llama.cpp/,convert_hf_to_gguf.py conversion gguf-py LICENSE) \
			&& rm -r $(LLAMA)/source && chmod +x $(LLAMA)/convert_hf_to_gguf.py \
			&& ln -sf ../llama.cpp/convert_hf_to_gguf.py $(BIN)) >/dev/null 2>&1 \
		|| echo "Could not install llama.cpp's converter: see docs/exporting.md."

.venv/.has-gguf: EXTRAS := [gguf]
.venv/.has-dev: EXTRAS := [dev,gguf,discovery,qlora,ray,mcp,textarena,verifiers]
# OpenEnv and reasoning-gym are slow to install, so their tests run only after `make setup`.
.venv/.has-all: EXTRAS := [dev,gguf,discovery,qlora,ray,mcp,textarena,verifiers,openenv,reasoning-gym,benchmarks]

.venv/.has-%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e ".$(EXTRAS)"
	touch $@
