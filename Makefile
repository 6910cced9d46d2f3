# SPDX-License-Identifier: GPL-2.0
#
# Builds, tests and installs oxprof; `make help` lists the targets. The rules that compile the
# module are in Kbuild.

# The guest that the targets `guest` and `fixtures` build for.
KERNEL ?= stock
GUEST_ARCH ?= x86_64

setup := tools/testing/setup
cargo := cargo --quiet
manifest := --manifest-path tools/Cargo.toml
libraries := liboxprof_arcs.so liboxprof_jvmti.so
driver-sources := $(shell find Kbuild Kconfig include rust arch -type f 2>/dev/null)
scripts = $(shell grep -rlE '^(\#!/bin/(ba)?sh|\# shellcheck shell=)' .ci tools --exclude-dir=target)
python-scripts = $(shell grep -rlE '^\#!/usr/bin/python3' tools --exclude-dir=target)

MAKEFLAGS += --no-print-directory

# $(call kbuild,KERNEL,ARCH,SOURCE,OUTPUT) runs Kbuild in the toolchain, against a guest's kernel.
# It always sets MO=, because without that Kbuild's cleaning deletes object files all over the
# checkout.
cross-arm64 := ARCH=arm64 CROSS_COMPILE=aarch64-linux-gnu-
compiler-debug := LLVM=1
kbuild = linux=$$($(setup)/kernel $1 $2) && mkdir -p $4 && MAKEFLAGS= $(setup)/toolchain \
	make -s -C "$$linux/build" $(compiler-$1) $(cross-$2) M="$(CURDIR)/$3" MO="$(CURDIR)/$4" \
	CONFIG_DEBUG_INFO_BTF_MODULES=

.PHONY: all help module debian-module install deb dkms-deb tools guest fixtures run check test test-host \
	test-guests test-kernels test-dkms test-in-tree soak lint bench fuzz clean FORCE
.NOTPARALLEL:
.DELETE_ON_ERROR:

all: module tools

help:
	@echo 'make                  build/oprofile.ko for the stock kernel, and build/bin/oxprof'
	@echo 'make run              profile a C program in a guest; print a report, write a flame graph'
	@echo 'make module KDIR=DIR  only the module, for your own kernel tree'
	@echo 'make debian-module    only the module, for the running Debian kernel or RELEASE='
	@echo 'make install          what has been built, under PREFIX and DESTDIR'
	@echo 'make deb              the same as a Debian package'
	@echo 'make dkms-deb         a package that rebuilds the module for each new Debian kernel'
	@echo 'make check            the quick tests: those on the host, one stock guest, and KUnit'
	@echo 'make test             every test but the slow ones of make soak'
	@echo 'make test-kernels     further kernels and settings; and Linux 6.1 and 5.10 without the driver'
	@echo 'make test-dkms        the DKMS package, for two kernels in a guest'
	@echo 'make test-in-tree     build the driver inside a copy of a kernel tree, through its Kconfig'
	@echo 'make soak             the slow tests of JITs, names and ext4, an hour of rotation, and stress on the debug kernel'
	@echo 'make lint             rustfmt, clippy, rustdoc, import cycles, shellcheck, ruff and Sphinx'
	@echo 'make bench [B=NAME]   the benchmarks beside their peers'
	@echo 'make fuzz             the parsers of files and of seccomp filters under cargo-fuzz'

# build/oprofile.ko is the module that gets installed. When we put the stock kernel's module there,
# we keep a copy. A file that differs from the copy was built or signed by the user, and stays.
stock-copy := build/module/stock-copy.ko
users-module := $(shell cmp -s build/oprofile.ko $(stock-copy) || ls build/oprofile.ko 2>/dev/null)

ifdef KDIR
own := build/module/own-$(shell realpath -m "$(KDIR)" | cksum | cut -d' ' -f1)
module:
	@tools/packaging/check-kernel "$(KDIR)"
	@mkdir -p $(own)
	@$(MAKE) -s -C "$(KDIR)" M="$(CURDIR)" MO="$(CURDIR)/$(own)" modules
	@rm -f $(stock-copy) && cp $(own)/oprofile.ko build/
else ifdef users-module
module:
	@echo "oxprof: keeping your build/oprofile.ko; delete it to get the stock kernel's module" >&2
else
module: build/module/stock-x86_64/oprofile.ko
	@cp $< build/ && cp $< $(stock-copy)
endif

RELEASE ?= $(shell uname -r)

debian-module:
	@tree=$$(tools/packaging/debian-tree "$(RELEASE)") && PATH=/usr/bin:$$PATH $(MAKE) -s module KDIR="$$tree"

# This target builds nothing, because it is run with sudo and would leave root's files in build/.
install:
	@tools/packaging/install

deb: all
	@$(setup)/host deb
	@tools/packaging/deb

dkms-deb:
	@tools/packaging/dkms-deb

# The module of each guest is built in build/module/KERNEL-ARCH.
stem-kernel = $(firstword $(subst -, ,$*))
stem-arch = $(lastword $(subst -, ,$*))

# This file names the kernel's folder in the cache. It is rewritten only if that name changes, so
# that a new kernel, and nothing less, rebuilds the modules.
build/module/%/kernel: FORCE
	@mkdir -p $(@D) && $(setup)/kernel $(stem-kernel) $(stem-arch) >$@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@
.PRECIOUS: build/module/%/kernel

build/module/%/oprofile.ko: $(driver-sources) build/module/%/kernel
	@echo 'oxprof: building the module for the $(stem-kernel) $(stem-arch) kernel' >&2
	@$(call kbuild,$(stem-kernel),$(stem-arch),.,$(@D)) modules
	@touch $@

tools:
	@$(setup)/host base
	@test -e build/bin/oxprof || echo 'oxprof: building the tools: about 5 minutes' >&2
	@$(cargo) build --release --workspace $(manifest)
	@$(call lay-out,tools/target/release,build)

# $(call lay-out,FROM,PREFIX) copies the command and its libraries to where an install has them.
lay-out = mkdir -p $2/bin $2/lib/oxprof && cp -puf --remove-destination $1/oxprof $2/bin && \
	for library in $(libraries); do \
		test ! -e $1/$$library || cp -puf --remove-destination $1/$$library $2/lib/oxprof; done

# What tools/testing/vm puts into a guest: the module and the tools.
guest: build/module/$(KERNEL)-$(GUEST_ARCH)/oprofile.ko guest-$(GUEST_ARCH)

guest-x86_64: tools
	@$(call lay-out,tools/target/release,build/guest/x86_64)

guest-arm64:
	@test -e build/guest/arm64 || echo 'oxprof: building the tools for arm64: about 4 minutes' >&2
	@$(setup)/cargo-arm64 build --quiet --no-default-features -p oxprof -p oxprof-arcs
	@$(call lay-out,build/cargo-arm64/aarch64-unknown-linux-gnu/release,build/guest/arm64)

# What the guest tests need as well: programs to profile, and modules that exist only for tests.
workloads = make -s -C tools/testing/workloads GUEST_ARCH=$(GUEST_ARCH) OUT="$(CURDIR)/build/workloads/$(GUEST_ARCH)"
workloads-x86_64 = $(workloads)
workloads-arm64 = $(setup)/toolchain $(workloads) CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++
test-modules := $(patsubst tools/testing/modules/%/Kbuild,%,$(wildcard tools/testing/modules/*/Kbuild))
test-module-sources := $(wildcard tools/testing/modules/*/Kbuild tools/testing/modules/*/*.[ch])
modules-dir := build/module/$(KERNEL)-$(GUEST_ARCH)

fixtures: $(test-modules:%=$(modules-dir)/test/%/built)
	@mkdir -p build/workloads/$(GUEST_ARCH) && $(workloads-$(GUEST_ARCH))
	@$(workloads) -C go

$(modules-dir)/test/%/built: $(test-module-sources) $(modules-dir)/kernel
	@$(call kbuild,$(KERNEL),$(GUEST_ARCH),tools/testing/modules/$*,$(@D)) modules
	@touch $@

# The debug guest gets a second oprofile.ko, which drives a model of an AVR32 processor.
ifeq ($(KERNEL),debug)
fixtures: $(modules-dir)/test/avr32/built
$(modules-dir)/test/avr32/built: $(driver-sources) $(wildcard tools/testing/modules/avr32/*) $(modules-dir)/kernel
	@$(call kbuild,$(KERNEL),x86_64,.,$(@D)) OPROFILE_AVR32_MODEL=y modules
	@touch $@
endif

run: all
	@tools/testing/demo/run

check test test-host test-guests test-kernels test-dkms soak:
	@$(setup)/host base test deb
	@tools/testing/run-tests $@

test-in-tree:
	@tools/testing/in-tree

# The driver is linted three times, because no one build compiles all of it: the KUnit tests need
# the debug kernel, and each architecture its own. CUSTOM_LIBFUZZER_PATH spares compiling libFuzzer,
# which `cargo check` would not link anyway.
lint:
	@$(setup)/host base lint
	cargo fmt --all --check $(manifest)
	rustfmt --check --edition 2024 tools/testing/fuzz/*.rs
	cargo clippy --quiet --workspace --all-targets $(manifest) -- -D warnings
	RUSTDOCFLAGS=-Dwarnings $(cargo) doc --workspace --no-deps --document-private-items $(manifest)
	CUSTOM_LIBFUZZER_PATH=$(CURDIR)/build/libunused.a $(cargo) check --target-dir build/lint/fuzz \
		--manifest-path tools/testing/fuzz/.cargo-fuzz/Cargo.toml
	$(cargo) run $(manifest) -p oxprof-cycles --example check -- rust/lib.rs tools/arcs/src/lib.rs
	$(setup)/toolchain rustfmt --check --edition 2021 rust/lib.rs
	$(call kbuild,debug,x86_64,.,build/lint/x86_64) CLIPPY=1 KRUSTFLAGS=-Dwarnings rust/lib.o \
		OPROFILE_RUSTDOC=y
	$(call kbuild,debug,x86_64,.,build/lint/avr32) CLIPPY=1 KRUSTFLAGS=-Dwarnings rust/lib.o \
		OPROFILE_AVR32_MODEL=y
	$(call kbuild,stock,arm64,.,build/lint/arm64) CLIPPY=1 KRUSTFLAGS=-Dwarnings rust/lib.o
	$(setup)/toolchain shellcheck -x $(scripts)
	$(setup)/ruff check --quiet --no-cache $(python-scripts)
	sphinx-build -q -W --keep-going -C -D project=oxprof Documentation build/manual

bench: all
	@$(setup)/host test bench
	@tools/testing/run-benchmarks $(B)

fuzz:
	for target in stream recording perfdata unwind seccomp lists module; do \
		mkdir -p build/fuzz/$$target && cargo +nightly fuzz run --fuzz-dir tools/testing/fuzz/.cargo-fuzz \
			$$target build/fuzz/$$target -- -max_total_time=60 || exit; done

clean:
	rm -rf build tools/target
