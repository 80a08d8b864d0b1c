# make           installs and builds what is lacking, and leaves target/release/ramet ready to use
# make demo      boots, suspends, resumes and forks a VM
# make deb       a Debian package, in target/deb
# make check     lint, and every test that needs no guest; it builds neither the release nor the kernel
# make lint      rustfmt, clippy, cargo-deny, circles of imports, Kubernetes' schemas, shellcheck, ruff, mypy,
#                eslint and tsc
# make docs      rewrites docs/openapi.json and the generated pages of docs/reference
# make test      the unit tests, then the tests with real guests; test-all adds the slow ones, and schemathesis
# make test-hosts the engine on a parallel AMD host and on an Intel host, both emulated; part of test-all
# make bench     the benchmarks
# make fuzz      each fuzzer, or those in FUZZ_TARGETS, for FUZZ_SECONDS (600)
#
# Every path here is relative, so the checkout's own may hold spaces.

TRIPLE := x86_64-unknown-linux-gnu
BUILT := target/$(TRIPLE)/release
GUEST := $(BUILT)/guest
PAGE := $(BUILT)/ui
RAMET := target/release/ramet
INSTALLER := packaging/cargo/Cargo.toml
LINKS := $(RAMET) $(RAMET)-vmm $(RAMET)-guest $(RAMET)-fetch

# Where rustup puts cargo, for a shell that was opened before it did.
export PATH := $(PATH):$(HOME)/.cargo/bin
export CARGO_TARGET_DIR := target
# The variable replaces the flags in .cargo/config.toml, and the programs must stay static.
ifneq ($(origin RUSTFLAGS),undefined)
export RUSTFLAGS += -C target-feature=+crt-static
endif

# A daemon refuses a /dev/kvm that this user may not open. The demo and the tests then emulate.
ifeq ($(shell test ! -e /dev/kvm || test -w /dev/kvm || echo closed),closed)
export RAMET_EMULATE ?= 1
endif

TEST_THREADS ?= 2
TEST_ARGS ?=
# Folders of tests/clients; none is all.
SUITES ?=
SCRIPT_TESTS := python3 -m unittest discover --start-directory scripts
# Under make --jobs, cargo would be told of a job server that it cannot reach, and warn for each crate.
RUST_TESTS := env -u MAKEFLAGS cargo test --locked --workspace --exclude ramet-tests
# Selecting the workspace gives the dependencies the features that they have in test-rust, so none is built twice.
GUEST_TESTS := cargo test --locked --workspace
# test-guests runs these modules of tests/vm apart from the others, so that both of its jobs end together.
VM_MODULES := $(basename $(notdir $(wildcard tests/vm/*.rs)))
LATE_MODULES := policy ports recreate resume scale store vmm
ON_KVM := --config 'target.$(TRIPLE).runner = ["tests/on-kvm.sh"]'

.PHONY: all tools programs kernel demo check docs lint lint-rust lint-scripts test test-all test-unit test-rust test-scripts
.PHONY: test-guests test-programs test-vm test-vm-early test-vm-late
.PHONY: test-hosts test-emulated test-linux test-clients test-tools test-api test-deb test-install releases deb bench fuzz clean
ifndef SIDE_BY_SIDE
.NOTPARALLEL:
endif
.DELETE_ON_ERROR:

# .ci/run sets the variable. Each command of these targets then adds its time to that file.
ifdef RAMET_TIMES
TIMED := tools programs $(GUEST)/vmlinux $(GUEST)/initrd $(PAGE)/index.html lint-rust lint-scripts test-rust test-scripts
TIMED += test-tools test-programs test-clients test-vm-early test-vm-late test-linux test-emulated test-deb
$(TIMED): private SHELL = scripts/timed.sh $(@F) /bin/sh
endif

all: $(LINKS) $(GUEST)/vmlinux $(GUEST)/initrd $(PAGE)/index.html

tools:
	@command -v cargo >/dev/null || { echo "cargo is missing; install Rust from https://rustup.rs" >&2; exit 1; }
	@scripts/install-packages.sh

programs: tools
	cargo build --locked --release --bin ramet --bin ramet-vmm --bin ramet-guest --bin ramet-fetch

# The empty recipe makes make look at the file again once cargo has run.
$(BUILT)/ramet-guest: programs ;

$(LINKS): | programs
	@mkdir -p $(@D) && ln -sfn ../$(TRIPLE)/release/$(@F) $@

kernel: $(GUEST)/vmlinux

# A new file takes the old one's name, because VMs link to the parts that are read-only.
$(GUEST)/vmlinux: guest-kernel/build.sh $(wildcard guest-kernel/config/* $(RAMET_KERNEL_SOURCE)) | tools
	@mkdir -p $(@D)
	@kernel=$$(guest-kernel/build.sh) && for file in bzImage vmlinux; do \
		install -m 444 "$$kernel/$$file" $(@D)/$$file.new && mv -f $(@D)/$$file.new $(@D)/$$file || exit; \
	done

$(GUEST)/initrd: $(BUILT)/ramet-guest guest-agent/build.sh $(wildcard guest-agent/etc/*)
	guest-agent/build.sh $< $(@D)

$(PAGE)/index.html: clients/ui/build.sh clients/ui/package-lock.json clients/ui/tsconfig.json $(wildcard clients/ui/src/* clients/ui/src/*/*)
	clients/ui/build.sh $(@D)

demo: all
	@scripts/demo.sh

deb: all
	@packaging/deb/build.sh $(BUILT) target/deb

check:
	$(MAKE) --jobs=2 SIDE_BY_SIDE=1 lint test-unit

# That makes two queues: cargo locks its directory, and the SDKs' linters and tests write the same files.
ifdef SIDE_BY_SIDE
test-rust: | lint-rust
test-scripts: | lint-scripts
endif

lint: lint-rust lint-scripts

lint-rust: tools
	cargo fmt --all --check
	cargo fmt --manifest-path tests/fuzz/Cargo.toml --check
	cargo fmt --manifest-path $(INSTALLER) --check
	scripts/lint-layers.py
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --manifest-path $(INSTALLER) --locked --target-dir target/installer -- -D warnings
	scripts/lint-crates.sh

lint-scripts: tools
	@command -v shellcheck >/dev/null || scripts/install-packages.sh shellcheck
	find . \( -path ./target -o -name node_modules \) -prune -o -name '*.sh' -type f -exec shellcheck .ci/run {} +
	scripts/lint-kubernetes.sh
	scripts/lint-python.sh
	scripts/lint-js.sh
	clients/typescript/lint.sh
	clients/ui/lint.sh

# The tests that find a page out of date rewrite it instead. routes.md is made from openapi.json, so it comes later.
docs: export RAMET_UPDATE_OPENAPI := 1
docs: tools
	$(RUST_TESTS) --tests -- the_checked_in_description
	$(SCRIPT_TESTS) --pattern test_reference.py

test: test-unit test-guests

test-all: override TEST_ARGS += --include-ignored
test-all: export RAMET_TEST_ALL := 1
test-all: releases test test-hosts test-api test-install

test-unit: test-rust test-scripts

test-rust: tools
	$(RUST_TESTS) -- $(TEST_ARGS)

test-scripts: tools
	$(SCRIPT_TESTS)
	clients/python/test.sh
	clients/ui/test.sh
	clients/typescript/test.sh

# Two suites run at once, and emulated CPUs that must share a core mostly wait for each other.
test-guests: export RAMET_EMULATOR_CPUS ?= $(shell cores=$$(nproc); echo $$((cores < 4 ? 1 : 2)))
test-guests: all test-tools test-programs
	$(MAKE) --jobs=2 SIDE_BY_SIDE=1 TEST_ARGS='$(TEST_ARGS)' test-clients test-vm-early test-linux test-vm-late test-emulated test-deb

test-programs: tools
	$(GUEST_TESTS) --test vm --test linux --test emulated --no-run

test-vm-early: SKIPPED := $(LATE_MODULES)
test-vm-late: SKIPPED := $(filter-out $(LATE_MODULES),$(VM_MODULES))
test-vm test-vm-early test-vm-late: all
	$(GUEST_TESTS) --test vm $(ON_KVM) -- --test-threads=$(TEST_THREADS) $(SKIPPED:%=--skip %::) $(TEST_ARGS)

test-emulated: all
	$(GUEST_TESTS) --test emulated -- --test-threads=$(TEST_THREADS) $(TEST_ARGS)

test-linux: all test-tools
	$(GUEST_TESTS) --test linux -- --test-threads=$(TEST_THREADS) $(TEST_ARGS)

test-hosts: all
	@scripts/install-packages.sh g++ patch xorriso
	for part in qemu bochs linux-6.1 linux-6.12; do tests/hosts/debian.sh $$part >/dev/null || exit; done
	$(GUEST_TESTS) --test hosts -- --test-threads=$(TEST_THREADS) $(TEST_ARGS)

test-clients: all test-tools
	tests/clients/run.sh $(SUITES)

test-deb: all
	package=$$(packaging/deb/build.sh $(BUILT) target/deb) && tests/packages/deb.sh "$$package"

# It builds the last commit anew, as a user's cargo install does.
test-install: all
	tests/packages/cargo.sh

releases: tools
	tests/releases/build.sh target/releases

test-api: all
	scripts/check-api.sh

test-tools:
	@scripts/install-packages.sh docker-registry skopeo zstd openssh-client rsync $$(command -v chromium >/dev/null || echo chromium)
	@scripts/seaweedfs.sh >/dev/null

bench: all
	$(RAMET) bench

fuzz: tools
	@command -v c++ >/dev/null || scripts/install-packages.sh g++
	tests/fuzz/run.sh $(FUZZ_TARGETS)

clean:
	cargo clean
