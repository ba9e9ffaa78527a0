# Entry points only: the logic is in scripts/.

# SETUP=true skips installing system packages.
SETUP := scripts/setup
CARGO_TARGET_DIR ?= target

# Benchmarks run in their package's directory, so the path must be absolute.
ifdef FIRECRACKER
export ONCEVM_BENCH_FIRECRACKER := $(abspath $(FIRECRACKER))
endif

.PHONY: help run test test-slow test-intel test-kernels test-bare test-deploy lint readme versions packages jupyter data-tests soak humaneval workbench browser e2b e2b-versions dev-machine cpython-tests stock-kernel fuzz mutants fuzz-api bench bench-rig bench-intel bench-e2b package test-install

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "make %-13s %s\n", $$1, $$2 }' Makefile

run: ## Set up, build, and print 42 from Python in a microVM
	@$(SETUP) run
	@scripts/first-build
	"$(CARGO_TARGET_DIR)/release/oncevm" run python -c 'print(6*7)'

test: ## Set up, lint and test; without hardware KVM, test in the rig too
	@$(SETUP) run lint test rig
	@$(MAKE) --no-print-directory lint
	@scripts/test

test-slow: ## Run the slowest tests, which `make test` leaves out
	@$(SETUP) run test rig
	cargo build --release --workspace
	@scripts/test-slow

test-intel: ## Test the VMM, workers and much of the executor on kvm_intel, under Bochs
	@$(SETUP) run rig intel
	cargo build --release --workspace
	@scripts/test-intel

test-kernels: ## Test the VMM and workers in the rig, on Debian's oldest and latest kernels
	@$(SETUP) run rig
	cargo build --release --workspace
	@scripts/test-kernels

test-bare: ## Go from a clone to 42 with no apt, no root and no user namespaces
	@$(SETUP) run
	@scripts/test-bare

test-deploy: ## Run the container, the systemd unit and the Kubernetes manifests
	@$(SETUP) run test rig deploy
	cargo build --release --workspace
	@scripts/test-deploy

lint: ## Run the formatters' checks, linters and type checkers
	@$(SETUP) lint
	@scripts/lint

package: ## Build a Debian package, with the guest kernel in it
	@$(SETUP) run lint
	@scripts/package

test-install: ## Check the package, cargo install --git and a git dependency, as a new user
	@$(SETUP) run lint
	@scripts/test-install

readme: ## Run the README's commands as they are written
	@$(SETUP) run test readme
	@scripts/readme

versions: ## Compare warm and cold starts on each version of each language
	@$(SETUP) run rig
	cargo build --release --workspace
	@scripts/versions

packages: ## Install 20 popular packages from PyPI and 10 from npm, and use each
	@$(SETUP) run test rig
	cargo build --release --workspace
	@scripts/popular-packages

jupyter: ## Compare Python's cells with those of a real Jupyter kernel
	@$(SETUP) run lint rig
	cargo build --release --workspace
	@scripts/jupyter

data-tests: ## Compare a sample of numpy's and pandas's own tests in a guest and on the host
	@$(SETUP) run rig
	cargo build --release --workspace
	@scripts/data-tests

soak: ## Run 12,000 VMs on the host and 400 in the rig, killing some
	@$(SETUP) run rig
	@scripts/soak

humaneval: ## Judge the HumanEval solutions, and broken ones; MBPP=path adds that set
	@$(SETUP) run lint
	cargo build --release --workspace
	@scripts/humaneval

workbench: ## Use real packages and a real project, and move 200 MB and 10,000 files
	@$(SETUP) run lint test rig
	cargo build --release --workspace
	@scripts/workbench

browser: ## Build the browser image, and drive it from a job and with Playwright
	@$(SETUP) run test rig
	cargo build --release --workspace
	@scripts/browser

e2b: ## Test E2B's SDKs in full, and LangChain, smolagents, OpenAI's agents and Inspect
	@$(SETUP) run lint test rig
	cargo build --release --workspace
	@scripts/e2b

e2b-versions: ## Test E2B's newest SDKs, and the older one that OpenAI's agents pin
	@$(SETUP) run lint test rig
	cargo build --release --workspace
	@scripts/e2b-versions

dev-machine: ## Clone, build, test, serve and patch real projects in the dev image, and use apt, ssh and psql
	@$(SETUP) run test rig
	cargo build --release --workspace
	@scripts/dev-machine

cpython-tests: ## Compare CPython's own tests in a guest and on the host
	@$(SETUP) run rig cpython
	cargo build --release --workspace
	@scripts/cpython-tests

stock-kernel: ## Boot Debian's own kernel on our devices, in the rig
	@$(SETUP) run rig
	cargo build --release --workspace
	@scripts/stock-kernel

fuzz: ## Fuzz each parser of a guest's input for 15 minutes, and show the coverage
	@scripts/fuzz

mutants: ## Check that the tests of devices and protocol notice each change to their code
	@scripts/mutants

fuzz-api: ## Run Schemathesis against the service's OpenAPI document
	@$(SETUP) run lint test
	cargo build --release --workspace
	@scripts/fuzz-api

bench: ## Run the benchmarks; FIRECRACKER=path adds a side-by-side run
	@$(SETUP) run bench
	@scripts/bench

bench-intel: ## Count the instructions of restores and Python runs, in the Intel rig
	@$(SETUP) run rig intel
	@scripts/bench intel

bench-rig: ## Run the speed benchmark in the AMD rig
	@$(SETUP) run rig
	@scripts/bench rig

bench-e2b: ## Time a sandbox's first cell through E2B's SDK, and through our client
	@$(SETUP) run lint
	cargo build --release --workspace
	@scripts/bench-e2b
