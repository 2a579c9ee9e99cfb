PYTHON ?= python3
BIN := .venv/bin
DATA ?= data

.PHONY: demo test test-slow test-upstream test-install lint docs pictures benchmark

demo: .venv/has-demo
	$(BIN)/python examples/penguins.py

# Each worker has a core to itself, so BLAS threads would only get in the way.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal

test: .venv/has-dev
	$(PYTEST) -m "not slow"

test-slow: .venv/has-dev
	$(PYTEST) -m slow

test-upstream: .venv/has-dev
	$(BIN)/python tests/upstream/run.py

test-install:
	tests/install.sh $(PYTHON)

docs: .venv/has-dev
	$(BIN)/sphinx-build -q -W --keep-going docs build/html

pictures: .venv/has-dev
	$(BIN)/python docs/pages.py

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/has-benchmarks
	$(BIN)/python -m benchmarks --data $(DATA) $(PROBLEMS)

.venv/has-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
