PYTHON ?= python3
BIN := .venv/bin
PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(TESTS)
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: install demo test test-compose test-oldest test-newest lint stubs bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/dev-installed: .venv/installed
	$(PIP) --editable '.[dev]'
	touch $@

demo: install
	out=runs/demo-$$(date +%Y%m%d-%H%M%S); \
	$(BIN)/fedtide run demo --processes 4 --out $$out && $(BIN)/fedtide report $$out

test: .venv/dev-installed
	$(BIN)/python $(PYTEST)

# With IMAGE=NAME, it tests that image and builds none.
test-compose: .venv/dev-installed
	FEDTIDE_IMAGE=$(IMAGE) $(BIN)/python -m pytest -m containers tests/deploy

# These two test the ends of the ranges in pyproject.toml, each in an environment of its own. Flower brings uv.
test-oldest: install
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/oldest
	$(BIN)/uv pip compile pyproject.toml --quiet --python .venv/oldest --resolution lowest-direct --no-deps \
	  --extra huggingface --extra privacy --extra tensorboard --output-file .venv/oldest/bounds.txt
	$(BIN)/uv pip install --quiet --python .venv/oldest --constraint .venv/oldest/bounds.txt --editable '.[dev]'
	.venv/oldest/bin/python $(PYTEST)

test-newest: install
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/newest
	$(BIN)/uv pip install --quiet --python .venv/newest --editable '.[dev]'
	.venv/newest/bin/python $(PYTEST)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python proto/generate.py --check

stubs: .venv/dev-installed
	$(BIN)/python proto/generate.py

bench: .venv/dev-installed
	$(PIP) pfl==0.6.0
	rm .venv/dev-installed  # pfl takes an older dp-accounting than the tests need.
	$(BIN)/python benchmarks/rounds.py
	$(BIN)/python benchmarks/framing.py
	$(BIN)/python benchmarks/compression.py
	$(BIN)/python benchmarks/secure.py
	$(BIN)/python benchmarks/sites.py
	$(BIN)/python benchmarks/fine_tuning.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/simulator.py
	$(BIN)/python benchmarks/workers.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/report.py
	$(BIN)/python benchmarks/scheduling.py cost
	$(BIN)/python benchmarks/endurance.py
