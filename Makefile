PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

CPP_FILES = $(shell find csrc test benchmarks -name '*.cpp' -o -name '*.h')
BENCHMARKS ?= recording instructions reading startup emulator edge remote traces
FUZZ_SECONDS ?= 60
PYTEST_ARGS ?= -n 2

.PHONY: demo test lint docs bench soak stress sanitize sweep fuzz clean

demo: $(VENV)/.package
	$(BIN)/python examples/train_on_mps.py

test: $(VENV)/.tools
	@bash .ci/programs node chromium
	$(BIN)/python -m pytest $(PYTEST_ARGS)

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

docs: $(VENV)/.tools
	rm -rf docs/source/generated
	$(BIN)/sphinx-build -q -W --keep-going -E docs/source docs/build

bench: $(VENV)/.tools
	set -e; for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python benchmarks/$$name.py; done

soak: $(VENV)/.package
	$(BIN)/python benchmarks/soak.py

stress: $(VENV)/.package
	$(BIN)/python test/robustness/cycles.py 10000

sweep: $(VENV)/.tools
	$(BIN)/python test/emulator/opinfo_sweep.py

fuzz: $(VENV)/.tools
	$(BIN)/pip install -q atheris
	set -e; for reader in spool traces requests; do $(BIN)/python test/fuzz/run.py $$reader $(FUZZ_SECONDS); done

# ThreadSanitizer cannot start where the kernel randomizes addresses widely, so that is switched off.
sanitize: build/recorder_test.thread build/recorder_test.address
	$(if $(shell command -v setarch),setarch -R) build/recorder_test.thread
	build/recorder_test.address

build/recorder_test.%: test/native/recorder_test.cpp $(wildcard csrc/recorder/*)
	@mkdir -p build
	$(CXX) -std=c++20 -O1 -g -Wall -Wextra -Werror -fsanitize=$*,undefined -fno-sanitize-recover=all -pthread \
		-Icsrc $(filter %.cpp,$^) -o $@

$(VENV)/.package: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --upgrade pip
	$(BIN)/pip install -q torch==2.13.0 -e .
	@touch $@

$(VENV)/.tools: $(VENV)/.package requirements-dev.txt requirements-dev-no-deps.txt
	$(BIN)/pip install -q -r requirements-dev.txt
	$(BIN)/pip install -q --no-deps -r requirements-dev-no-deps.txt
	@touch $@

clean:
	rm -rf build dist docs/build docs/source/generated
