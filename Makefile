PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: install demo test lint stubs bench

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
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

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
	$(BIN)/python benchmarks/fine_tuning.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/simulator.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/report.py
	$(BIN)/python benchmarks/scheduling.py cost
	$(BIN)/python benchmarks/endurance.py
