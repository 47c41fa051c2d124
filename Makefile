PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PROJECTS := pyproject.toml $(wildcard plugins/*/pyproject.toml)
SOURCES := hal_core $(patsubst %/plugin.py,%,$(wildcard plugins/*/hal_*/plugin.py))

# CUDA's libraries are gigabytes, so they are fetched only where there is an NVIDIA driver.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | \
	sed -n '1s/^\([0-9][0-9]*\)\..*/\1/p')
CUDA := ./plugins/hal_cuda$(if $(DRIVER),[$(shell [ $(DRIVER) -ge 580 ] && echo cu13 || echo cu12)])

.PHONY: demo test lint mlu-standin venv

demo: $(VENV)/.demo
	$(BIN)/hal devices
	$(BIN)/hal bench resnet50

test: $(VENV)/.test
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(PYTEST_ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict $(SOURCES)
	$(BIN)/lint-imports

mlu-standin:
	$(MAKE) -C plugins/hal_mlu/tests/standin PREFIX=$(CURDIR)/build/neuware

venv: $(BIN)/python

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: $(PROJECTS) | venv
	$(INSTALL) -e . -e ./plugins/hal_cpu -e '$(CUDA)'
	@touch $@

$(VENV)/.test: $(PROJECTS) | venv
	$(INSTALL) -e '.[examples,test]' -e ./plugins/hal_cpu -e '$(CUDA)' -e ./plugins/hal_mlu \
		-e ./plugins/hal_opencl
	@touch $@

# mypy reads the frameworks' own types, so it needs them installed.
$(VENV)/.lint: $(VENV)/.test
	$(INSTALL) -e '.[lint,onnx,ray,torch]'
	@touch $@
