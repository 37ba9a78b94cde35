PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal
# The maths, each algorithm, replay, an exact resume, and the public surface.
QUICK := tests/functional tests/algorithms tests/replay/test_buffer.py tests/resume/test_exact.py \
	tests/test_public.py tests/test_docs.py tests/test_imports.py

.PHONY: install browser run docs lint types bytecode pytest quick test bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

run: install
	$(BIN)/python train.py fit --config configs/ppo_mujoco.yaml $(ARGS)

# The report's test opens it in Chromium, and is skipped where that can't be had.
browser:
	@command -v chromium >/dev/null || { [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null \
		&& apt-get update -qq && apt-get install -y -qq chromium >/dev/null; } \
		|| echo "Install chromium to run the report's browser test."

docs: install
	$(BIN)/mkdocs build --quiet

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

types: install
	$(BIN)/mypy

# Spares each process that a test starts from compiling the package again.
bytecode: install
	$(BIN)/python -m compileall -q lit_rl tests

pytest: bytecode browser
	$(PYTEST) --durations 20 $(ARGS)

quick: lint bytecode
	$(PYTEST) --quick $(QUICK) $(ARGS)

# The tests leave a core idle while they wait for their jobs, so the other checks run beside them.
test: lint
	$(MAKE) --no-print-directory --jobs 3 pytest types docs

bench: install
	$(BIN)/python -m benchmarks.speed $(ARGS)
