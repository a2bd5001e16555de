PYTHON ?= python3
# More workers than cores, as many tests mostly wait. They take tests in the order that tests/conftest.py sets.
PYTEST_ARGS ?= -n 6 --maxschedchunk 1
# Or every worker would compile every test anew.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
INSTALLED := .venv/.installed
INTEGRATION_INSTALLED := .venv/.installed-integration
# Apart, and without its dependencies: they are large, and the tests only compare arguments with it.
SAGEMAKER := .venv/sagemaker
# As a plain path: the default import hook would double the start-up of every Python in the venv.
EDITABLE := --config-settings editable_mode=compat -e

.PHONY: demo test trials integration lint bench
.DELETE_ON_ERROR:

demo: $(INSTALLED)
	@$(BIN)/python examples/demo.py

test: $(INSTALLED)
	$(BIN)/python -m pytest -m 'not integration and not trial' $(PYTEST_ARGS)

trials: $(INSTALLED)
	$(BIN)/python -m pytest -m trial $(PYTEST_ARGS)

integration: $(INTEGRATION_INSTALLED)
	$(BIN)/python -m pytest -m integration $(PYTEST_ARGS)

bench: $(INTEGRATION_INSTALLED)
	@$(BIN)/python -m benchmarks $(BENCH_ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict sshlaunch
	$(BIN)/lint-imports

$(INSTALLED): setup.cfg constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install -c constraints.txt $(EDITABLE) '.[dev]'
	@touch $@

$(INTEGRATION_INSTALLED): $(INSTALLED)
	$(BIN)/python -m pip install -c constraints.txt $(EDITABLE) '.[integration]'
	$(BIN)/python -m pip install -c constraints.txt --no-deps --upgrade --target $(SAGEMAKER) sagemaker-training
	@touch $@

# Debian and Ubuntu ship Python without ensurepip. There the system's pip, if any, supplies the venv's.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || { \
		echo "sshlaunch needs Python 3.10 or newer. Name one: make PYTHON=python3.12 $(MAKECMDGOALS)" >&2; exit 1; }
	$(PYTHON) -m venv --without-pip .venv
	@$(BIN)/python -m ensurepip --default-pip >/dev/null 2>&1 \
		|| $(PYTHON) -m pip --python $(BIN)/python install --quiet pip \
		|| { echo "$(PYTHON) cannot put pip in a venv. On Debian and Ubuntu: sudo apt install python3-venv" >&2; exit 1; }
