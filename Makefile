PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -n 3 --dist worksteal

.PHONY: demo test test-slow test-core test-windows lint bench

demo: $(VENV)/has-callq
	$(BIN)/python examples/demo.py

test: $(VENV)/has-test
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/has-test-slow
	$(PYTEST) -m slow

# The queue, and a pipeline's commands, with their slow tests but few packages: for trying another Python.
CORE_TESTS = test_compat.py test_children.py backends/test_contract.py controller \
	pipeline/test_cli.py pool queue scheduler shipping wire worker
TOO_LONG = WithPreload or (each_instruction and inline) or two_gigabytes
test-core: $(VENV)/has-test-core
	$(PYTEST) --allow-missing-packages -k "not ($(TOO_LONG))" $(addprefix tests/,$(CORE_TESTS))

# On Windows itself, give these files to pytest. Here they run under wine, which takes long, so
# ARGS can choose among them: make test-windows ARGS="-k 'test_windows or sqlite'"
WINDOWS_TESTS = test_windows.py backends/test_contract.py backends/test_loky.py \
	jobs/test_contract.py jobs/test_futures.py jobs/test_upgrade.py
test-windows: | $(BIN)/python
	PYTHON=$(BIN)/python tests/wine $(VENV)/windows -m pytest --timeout 900 $(addprefix tests/,$(WINDOWS_TESTS)) $(ARGS)

lint: $(VENV)/has-test-slow $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-benchmarks
	for name in pools limits named preload standard_pool composing scaling large_globals own_modules web serving remote pipeline jobs; do $(BIN)/python benchmarks/$$name.py || exit; done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-callq: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
