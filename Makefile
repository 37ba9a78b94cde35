PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install browser run docs test bench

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

test: install browser docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/python -m compileall -q lit_rl tests
	$(BIN)/pytest --numprocesses 2 --dist worksteal --durations 20 $(ARGS)

bench: install
	$(BIN)/python -m benchmarks.speed $(ARGS)
