PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint benchmark

run: .venv/run.stamp
	$(BIN)/python -m exptrain +strategy=ddp_cpu $(ARGS)

# A third worker uses the time that tests spend waiting.
test: .venv/dev.stamp
	$(BIN)/python -m pytest -n 3 --dist worksteal $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/benchmarks.stamp
	$(BIN)/python -m benchmarks.speed $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/run.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	@touch $@

.venv/%.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	@touch $@ .venv/run.stamp
