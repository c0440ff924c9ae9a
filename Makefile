# PYTHON only installs uv, and may be any version. uv finds or downloads the one in .python-version.
PYTHON ?= python3
BIN := .venv/bin
UV := .venv-uv/bin/uv
INSTALL := $(UV) pip install --quiet --compile-bytecode
ACTIVATED := PATH="$(CURDIR)/$(BIN):$$PATH"
PYTEST_FLAGS := --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo docs docs-check docs-serve test lint-js install lock test-range test-lowest test-newest test-gpu

demo: install
	$(BIN)/avvp train tencats_demo

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m compileall -q avvp_zoo  # The tests start many processes, which may not write bytecode.
	$(ACTIVATED) $(BIN)/pytest $(PYTEST_FLAGS)

# A broken link or a malformed docstring fails the build. docs-check also fails on an outdated generated page.
docs docs-check: install
	$(ACTIVATED) $(BIN)/python tools/build_docs.py $(if $(filter docs-check,$@),--check)
	$(BIN)/zensical build --clean --strict

docs-serve: docs
	$(BIN)/zensical serve --open

# This needs Node.js 26.
lint-js: install
	for page in video index; do \
		$(BIN)/python -c "from avvp_zoo.review.pages import *; print(*map(read_asset, SCRIPTS['$$page']))" \
		| npx --yes eslint@10.17.0 --stdin --stdin-filename $$page.js || exit 1; \
	done

# With another torch, run the script in your own environment, after `pip install '.[dev]'`.
test-gpu: install
	$(BIN)/python benchmarks/gpu.py

install: .venv/installed

# Outside the checkout, pyenv does not read .python-version, which may name a version that it lacks.
$(UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/.venv-uv"
	.venv-uv/bin/python -m pip install --quiet --constraint requirements-tested.txt uv

.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear --seed .venv

.venv/installed: .venv/pyvenv.cfg pyproject.toml requirements-tested.txt
	$(INSTALL) --python .venv --requirement requirements-tested.txt
	$(INSTALL) --python .venv --no-deps --no-build-isolation --editable .
	touch $@

# Moves the tested versions to the newest. Run `make test` before committing them.
lock: | $(UV)
	$(UV) pip compile --quiet --universal --upgrade --python-version $(shell cat .python-version) --no-annotate \
		--extra dev --custom-compile-command "make lock" --output-file requirements-tested.txt pyproject.toml

test-range: test-lowest test-newest

test-lowest: | $(UV)
	$(call test_fresh_install,.venv-lowest,lowest-direct)

test-newest: | $(UV)
	$(call test_fresh_install,.venv-newest,highest)

# The demo runs before the tools are installed, so that an undeclared dependency shows.
define test_fresh_install
	$(UV) venv --quiet --clear $(1)
	$(INSTALL) --python $(1) --resolution $(2) --editable .
	$(1)/bin/avvp train tencats_demo --work-dir $(1)/demo
	$(INSTALL) --python $(1) --editable ".[dev]"
	$(1)/bin/pytest $(PYTEST_FLAGS)
endef
