VENV ?= .venv
PYTHON ?= python3
# Real data sets as .tar.gz files. Tests that need one skip where it is absent.
DATA ?= ../shared/data
# The GPU kit's folder, and the Python and the processor of the machine that it is for.
KIT ?= gpu-kit
KIT_PYTHON ?= 3.12
KIT_ARCH ?= x86_64
# The environment of `make test-lowest`.
LOWEST ?= .venv-lowest
# What those tests use beside the dependencies.
LOWEST_TOOLS := "moto[s3]" flask flask-cors playwright scikit-learn

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.vlp-installed
# With none of DeepSpeed's ops built, an install needs no compiler.
PIP := DS_BUILD_OPS=0 $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-fast test-tools test-lowest gpu gpu-kit lint install reference browser

demo: $(INSTALLED)
	@$(BIN)/vlp demo

test:
	@$(MAKE) --no-print-directory --jobs 3 test-tools
	env -u PYTHONDONTWRITEBYTECODE VLP_TEST_DATA=$(DATA) \
		$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

# Without the tests that are marked `slow`.
test-fast:
	@$(MAKE) --no-print-directory test ARGS="-m 'not slow' $(ARGS)"

test-tools: $(INSTALLED)-dev $(VENV)/img2dataset/bin/img2dataset $(VENV)/onnx-user/.installed browser

# Tests that reach every dependency, with each at exactly its lower bound in pyproject.toml.
test-lowest: $(LOWEST)/.installed
	env -u PYTHONDONTWRITEBYTECODE $(LOWEST)/bin/python -m pytest --rehearse @tests/lowest.txt $(ARGS)

$(LOWEST)/bin/uv:
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv

$(LOWEST)/.installed: pyproject.toml | $(LOWEST)/bin/uv
	sed -nE 's/.*"([A-Za-z0-9_-]+)(\[.*\])?>=([0-9.]+).*/\1==\3/p' $< > $(LOWEST)/bounds.txt
	DS_BUILD_OPS=0 $(LOWEST)/bin/uv pip install --quiet --python $(LOWEST)/bin/python \
		--constraint $(LOWEST)/bounds.txt --build-constraint $(LOWEST)/bounds.txt \
		--editable ".[coco,s3,tensorboard,test,wandb]" $(LOWEST_TOOLS)
	@touch $@

# The GPU's tests and rows. Once this has installed its packages, it needs no network.
gpu: $(INSTALLED) $(VENV)/gpu-kit
	$(BIN)/python -m eval.gpu_kit --kit $(VENV)/gpu-kit $(ARGS)

# Wheels for a GPU machine with no network. There, run: python3 -m eval.gpu_kit
gpu-kit:
	$(PYTHON) -m eval.gpu_kit.gather $(KIT) --python $(KIT_PYTHON) --arch $(KIT_ARCH)

$(VENV)/gpu-kit: constraints.txt eval/gpu_kit/wheels.txt eval/speed/peer.txt | $(BIN)/python
	$(BIN)/python -m eval.gpu_kit.gather $@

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

# What the user of an ONNX export has: no torch, and a later tokenizers than transformers allows.
$(VENV)/onnx-user/.installed: | $(BIN)/python
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile onnxruntime==1.32.0 tokenizers==1.0.1 pillow numpy
	@touch $@

# The report's tests open it in Chromium. Only root on Debian gets it installed; elsewhere they skip.
browser:
	@if ! command -v chromium >/dev/null && [ "$$(id -u)" = 0 ] && [ -e /etc/debian_version ]; then \
		apt-get update -qq && apt-get install -qq -y --no-install-recommends chromium >/dev/null; fi
