PYTHON ?= python3
BIN := .venv/bin
# The version that the tests and the published figures use.
TORCH := torch==2.13.0

.PHONY: setup demo test test-all test-gpu lint e2e chaos bench generate

setup: .venv/ready

.venv/ready: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Trimtab needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

demo: setup
	$(BIN)/trimtab demo

test: TIER := -m 'not slow'

# Hundreds of processes import our sources, and under PYTHONDONTWRITEBYTECODE each would compile them.
test test-all: setup
	$(BIN)/python -m compileall -q operator workload
	$(BIN)/pytest --numprocesses=logical --maxprocesses=4 --dist=worksteal $(TIER)

# For a machine with a GPU, and a build of torch for it.
test-gpu: setup
	$(BIN)/pytest tests/gpu/test_*.py

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

e2e: setup
	e2e/run.sh

# About 45 minutes. Another soak: make chaos SEED=2
SEED ?= 1
chaos: setup
	$(BIN)/python -m tests.chaos --seed $(SEED)
	CHAOS_SEED=$(SEED) e2e/run.sh e2e/test_chaos.py -s

# Name some to run only those: make bench ONLY="restart overhead"
bench: setup .venv/peers
	$(BIN)/python -m benchmarks $(ONLY)

# Apart from our own packages, and without its dependencies, which would bring a second torch.
.venv/peers: | setup
	$(BIN)/pip install --quiet --target $@.tmp --no-deps torchft-nightly==2026.10.26
	$(BIN)/pip install --quiet --target $@.tmp --upgrade \
		opentelemetry-sdk==1.39.1 opentelemetry-exporter-otlp-proto-http==1.39.1
	mv $@.tmp $@

generate: setup
	$(BIN)/python hack/generate.py
	$(BIN)/python -m hack.dashboards
	$(BIN)/python -m hack.reference
