# Entry points only: the logic is in scripts/.

# SETUP=true skips installing system packages.
SETUP := scripts/setup
CARGO_TARGET_DIR ?= target

# Benchmarks run in their package's folder, so the path must be absolute.
ifdef FIRECRACKER
export ONCEVM_BENCH_FIRECRACKER := $(abspath $(FIRECRACKER))
endif

.PHONY: help run test lint soak bench

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "make %-6s %s\n", $$1, $$2 }' Makefile

run: ## Set up, build, and print 42 from Python in a microVM
	@$(SETUP) run
	cargo build --release --workspace
	"$(CARGO_TARGET_DIR)/release/oncevm" run python -c 'print(6*7)'

test: ## Set up, lint and test; without hardware KVM, test in the rig too
	@$(SETUP) run lint rig
	@$(MAKE) --no-print-directory lint
	@scripts/test

lint: ## Run rustfmt, clippy, shellcheck, ruff and mypy
	@$(SETUP) lint
	@scripts/lint

soak: ## Restore and run 2,000 VMs on the host and 300 in the rig
	@$(SETUP) run rig
	@scripts/soak

bench: ## Run the benchmarks; FIRECRACKER=path adds a side-by-side run
	@$(SETUP) run
	cargo bench
