PYTHON ?= python3
BIN := .venv/bin
# Or every server that a test starts compiles its modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install serve test lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	touch $@

# Flags go in ARGS: make serve ARGS="--port 8000"
serve: install
	$(BIN)/acdir serve $(ARGS)

# ARGS="-m slow" runs the tests that this leaves to CI.
test: install
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	mkdir -p .cache/typing/acdir_server
	ln -sfn ../../../metrics ../../../networks .cache/typing/acdir_server/
	$(BIN)/mypy
