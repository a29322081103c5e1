# Each target sets up what it needs in a virtual environment, with an MPI from a wheel.
#
#   make demo       cluster the handwritten digits, and print a short benchmark
#   make test       run the tests; ARGS goes to pytest: make test ARGS="-k kmeans"
#   make test-gpu   run the tests that need a GPU
#   make lint       check style and types
#   make clean      remove the environments and the build

PYTHON ?= python3
# mpich or openmpi
MPI ?= mpich
RANKS ?= 2
VENV ?= .venv-$(MPI)

BIN := $(VENV)/bin
NATIVE := pyproject.toml CMakeLists.txt $(shell find mpicoll/_core/src)

export PATH := $(abspath $(BIN)):$(PATH)
export PIP_DISABLE_PIP_VERSION_CHECK := 1
export SKBUILD_BUILD_DIR := build/$(notdir $(VENV))

.PHONY: demo test test-gpu lint clean
.NOTPARALLEL:

demo: export MPICOLL_TRANSPORT := shm
demo: export OMP_NUM_THREADS := 1
demo: $(VENV)/.with-examples
	$(BIN)/mpiexec -n $(RANKS) $(BIN)/python examples/kmeans.py
	$(BIN)/mpiexec -n $(RANKS) $(BIN)/python -m mpicoll bench --quick

test: $(VENV)/.with-test
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.with-test $(VENV)/.with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

clean:
	rm -rf .venv-mpich .venv-openmpi build

# The build tools stay in the environment, so that a rebuild compiles only what has changed.
$(VENV)/.tools:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "mpicoll needs Python 3.11 \
	or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet scikit-build-core numpy cmake ninja
	@touch $@

# Installs mpicoll with one extra. The install is editable, so the checkout's Python files and the
# compiled extensions make one package, whichever folder Python starts in.
$(VENV)/.with-%: $(VENV)/.tools $(NATIVE)
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable ".[$(MPI),$*]"
	@touch $@
