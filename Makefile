PYTHON ?= python3
# Each set of dependencies has its own environment, so `make test` never needs TensorFlow.
CORE := .venv
FULL := .venv-interop
PIP := -m pip install --quiet --disable-pip-version-check
PYTEST := pytest --quiet --numprocesses auto --maxprocesses 4
# Quick tests that skip some cases without the interop dependencies.
TESTS_WITH_EXTRAS := $(shell grep -rl importorskip tests --include='test_*.py' --exclude-dir=interop)

.PHONY: demo test interop slow lint oldest bench environments clean

demo: $(CORE)/.core
	$(CORE)/bin/recordio convert sample_data/images out/demo --shards 2 --overwrite
	$(CORE)/bin/recordio validate out/demo --deep
	$(CORE)/bin/python examples/read_batches.py out/demo

test: $(CORE)/.test
	$(CORE)/bin/$(PYTEST)

interop: $(FULL)/.interop
	$(FULL)/bin/$(PYTEST) --dist loadfile tests/interop $(TESTS_WITH_EXTRAS)

slow: $(CORE)/.test $(FULL)/.interop
	$(CORE)/bin/$(PYTEST) -m slow
	$(FULL)/bin/$(PYTEST) -m slow tests/interop

lint: $(FULL)/.interop
	$(FULL)/bin/ruff check .
	$(FULL)/bin/ruff format --check .
	$(FULL)/bin/mypy

# The tests, with the lowest version of each dependency that pyproject.toml allows.
oldest: $(FULL)/.interop
	$(FULL)/bin/uv venv --quiet --clear --python $(FULL)/bin/python .venv-oldest
	$(FULL)/bin/uv pip install --quiet --python .venv-oldest --resolution lowest-direct -e '.[test]'
	.venv-oldest/bin/$(PYTEST)

bench: $(FULL)/.bench
	$(FULL)/bin/python benchmarks $(ARGS)

environments: $(CORE)/.test $(FULL)/.interop

clean:
	rm -rf .venv* out

$(CORE)/.core: pyproject.toml
	$(PYTHON) -m venv $(CORE)
	$(CORE)/bin/python $(PIP) -e .
	touch $@

$(CORE)/.test: $(CORE)/.core
	$(CORE)/bin/python $(PIP) -e '.[test]'
	touch $@

$(FULL)/.interop: pyproject.toml
	$(PYTHON) -m venv $(FULL)
	$(FULL)/bin/python $(PIP) -e '.[interop]'
	touch $@

$(FULL)/.bench: $(FULL)/.interop
	$(FULL)/bin/python $(PIP) -e '.[bench]'
	touch $@
