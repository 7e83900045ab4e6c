VENV ?= .venv
PYTHON ?= python3
# Real data sets as .tar.gz files. Tests that need one skip where it is absent.
DATA ?= ../shared/data

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.vlp-installed
# With none of DeepSpeed's ops built, an install needs no compiler.
PIP := DS_BUILD_OPS=0 $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-tools gpu lint install reference browser

demo: $(INSTALLED)
	@$(BIN)/vlp demo

test:
	@$(MAKE) --no-print-directory --jobs 3 test-tools
	env -u PYTHONDONTWRITEBYTECODE VLP_TEST_DATA=$(DATA) \
		$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

test-tools: $(INSTALLED)-dev $(VENV)/img2dataset/bin/img2dataset browser

# The GPU's tests and rows. Once this has installed its packages, it needs no network.
gpu: $(INSTALLED)-dev $(VENV)/speed-peer
	$(BIN)/python -m pytest -m gpu tests/losses tests/train/test_gpu.py
	$(BIN)/python eval/speed b16 head --quick $(ARGS)

$(VENV)/speed-peer: | $(INSTALLED)
	$(BIN)/python eval/speed/peer_packages.py

lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

reference: $(INSTALLED)
	$(BIN)/python docs/make_reference.py > docs/reference.md.new && mv docs/reference.md.new docs/reference.md

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# An environment that another checkout installed into must point here again.
ifneq ($(shell cat $(INSTALLED) 2>/dev/null),$(CURDIR))
.PHONY: $(INSTALLED)
endif

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into $(VENV); the first time, PyTorch takes a few minutes."
	$(PIP) --editable .
	@echo "$(CURDIR)" > $@

$(INSTALLED)-dev: $(INSTALLED)
	$(PIP) --no-compile --editable ".[dev]"
	@touch $@

# The tests train on its real output. It needs an older webdataset, so it lives apart.
$(VENV)/img2dataset/bin/img2dataset: | $(BIN)/python
	$(BIN)/python -m venv $(VENV)/img2dataset
	$(VENV)/img2dataset/bin/python -m pip install --quiet --no-compile img2dataset==1.47.0

# The report's tests open it in Chromium. Only root on Debian gets it installed; elsewhere they skip.
browser:
	@if ! command -v chromium >/dev/null && [ "$$(id -u)" = 0 ] && [ -e /etc/debian_version ]; then \
		apt-get update -qq && apt-get install -qq -y --no-install-recommends chromium >/dev/null; fi
