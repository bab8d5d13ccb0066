PYTHON ?= python3
BIN := .venv/bin
# The tests run ARM kernels under an emulator, and start servers of their own.
# Each pair is a program and the Debian package that has it.
TEST_PROGRAMS := cc:gcc chromium:chromium qemu-aarch64:qemu-user aarch64-linux-gnu-gcc:gcc-aarch64-linux-gnu \
	g++:g++ llvm-mca-19:llvm-19 $(if $(wildcard /etc/OpenCL/vendors/pocl.icd),,pocl:pocl-opencl-icd) \
	verilator:verilator yosys:yosys nextpnr-ice40:nextpnr-ice40 icepack:fpga-icestorm \
	redis-server:redis-server docker-compose:docker-compose curl:curl jq:jq \
	$(lastword initdb $(wildcard /usr/lib/postgresql/*/bin/initdb)):postgresql
MISSING = $(foreach pair,$(TEST_PROGRAMS),\
	$(if $(shell command -v $(firstword $(subst :, ,$(pair)))),,$(lastword $(subst :, ,$(pair)))))
# A file's tests share a process, and so their fixtures and builds. In their own order, the longest start first.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
SUDO = $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: chaos gpu-kit install demo lint test test-full test-programs

install: .venv/installed

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable '.[bench,dev]'
	touch $@ .venv/installed

demo: .venv/installed
	$(BIN)/ragtune tune examples/attention.json --trials 48 --seconds 120 --compare --out attention.ragtune

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-programs:
	$(if $(strip $(MISSING)),$(SUDO) apt-get update -qq && \
		$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
		$(strip $(MISSING)) libc6-dev libc6-dev-arm64-cross)

test: lint test-programs
	$(PYTEST)

test-full: lint test-programs
	$(PYTEST) -m 'full or not full'

# LENGTHS may name a folder of length files.
gpu-kit: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu_kit build/gpu-kit $(if $(LENGTHS),--lengths '$(LENGTHS)')

chaos: .venv/installed-dev test-programs
	$(BIN)/python -m benchmarks.fleet.chaos --faults 100
