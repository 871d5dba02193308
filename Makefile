PYTHON ?= python3
BIN := "$(CURDIR)/.venv/bin"
# The checkers read a copy in which metrics and networks lie inside the package, as they do in a wheel.
NESTED := .cache/nested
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
	rm -rf $(NESTED)/acdir_server && mkdir -p $(NESTED)
	cp -pR acdir_server $(NESTED) && cp -pR metrics networks $(NESTED)/acdir_server
	cd $(NESTED) && $(BIN)/lint-imports --no-cache --config ../../pyproject.toml
	cd $(NESTED) && $(BIN)/mypy --config-file ../../pyproject.toml
