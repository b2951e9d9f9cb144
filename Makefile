PYTHON ?= python3
BIN := .venv/bin
# The package index of the PyTorch build that you want, as its install instructions give it after --index-url.
TORCH_INDEX ?=
OLDEST ?= .venv-oldest

# Prints the folder that holds this Python's torch, if it is one that exptrain can use and has a torchvision.
# Otherwise pip could add a torchvision for CUDA to a torch for the CPU.
FIND_TORCH := from importlib.metadata import distributions; \
  [print(d.locate_file("")) for d in distributions(name="torch") \
   if [*map(int, d.version.split(".")[:2])] >= [2, 9] and [*distributions(name="torchvision")]]
# Without this pin, pip would replace torch with the one that the newest torchvision asks for.
PIN_TORCH := from importlib.metadata import distributions; \
  [print("torch==" + d.version) for d in [*distributions(name="torch")][:1]]
TAKE_TORCH = $(if $(TORCH_INDEX),$(BIN)/python -m pip install --index-url "$(TORCH_INDEX)" torch torchvision)
INSTALL = $(BIN)/python -m pip install $$($(BIN)/python -c '$(PIN_TORCH)') --editable

.PHONY: run test test-oldest lint benchmark

run: .venv/run.stamp
	$(BIN)/python -m exptrain +strategy=ddp_cpu $(ARGS)

# A third worker uses the time that tests spend waiting.
test: .venv/dev.stamp
	$(BIN)/python -m pytest -n 3 --dist worksteal $(ARGS)

test-oldest: $(OLDEST)/oldest.stamp
	$(OLDEST)/bin/python -m pytest -n 3 --dist worksteal $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/benchmarks.stamp
	$(BIN)/python -m benchmarks.speed $(ARGS)

# .venv sees the packages beside a torch that is already installed. pip changes nothing there.
$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(if $(TORCH_INDEX),,$(PYTHON) -c '$(FIND_TORCH)' >"$$(echo .venv/lib/python*/site-packages)/installed-torch.pth")

.venv/run.stamp: pyproject.toml | $(BIN)/python
	$(TAKE_TORCH)
	$(INSTALL) .
	@touch $@

.venv/%.stamp: pyproject.toml | $(BIN)/python
	$(TAKE_TORCH)
	$(INSTALL) ".[$*]"
	@touch $@ .venv/run.stamp

# Each `name>=version` in pyproject.toml becomes `name==version`, which needs Python 3.11.
# uv finds the test tools that fit far sooner than pip.
$(OLDEST)/oldest.stamp: pyproject.toml
	test -e $(OLDEST)/bin/uv || { $(PYTHON) -m venv $(OLDEST) && $(OLDEST)/bin/python -m pip install uv; }
	sed -n '/^\[project/,/^\[tool/p' $< | grep -o '"[A-Za-z][^"]*>=[0-9.]*' | sed 's/"//; s/>=/==/' >$(OLDEST)/bounds.txt
	$(OLDEST)/bin/uv pip install --python $(OLDEST)/bin/python --constraint $(OLDEST)/bounds.txt --editable ".[dev]"
	@touch $@
