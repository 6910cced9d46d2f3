# SPDX-License-Identifier: GPL-2.0
#
# The front door; `make help` lists what it offers. The module's own rules are in Kbuild.

KERNEL ?= stock
GUEST_ARCH ?= x86_64

setup := tools/testing/setup
cargo := cargo --quiet
manifest := --manifest-path tools/Cargo.toml
libraries := liboxprof_arcs.so liboxprof_jvmti.so
driver-sources := Kbuild $(shell find rust arch tools/testing/modules -type f 2>/dev/null)
scripts = $(shell grep -rlE '^(\#!/bin/(ba)?sh|\# shellcheck shell=)' .ci tools --exclude-dir=target)

MAKEFLAGS += --no-print-directory

# $(call kbuild,KERNEL,ARCH,SOURCE,OUTPUT): Kbuild, in the toolchain. Always with MO=: without it,
# cleaning would delete object files all over the checkout.
cross-arm64 := ARCH=arm64 CROSS_COMPILE=aarch64-linux-gnu-
compiler-debug := LLVM=1
kbuild = linux=$$($(setup)/kernel $1 $2) && mkdir -p $4 && MAKEFLAGS= $(setup)/toolchain \
	make -s -C "$$linux/build" $(compiler-$1) $(cross-$2) M="$(CURDIR)/$3" MO="$(CURDIR)/$4" \
	CONFIG_DEBUG_INFO_BTF_MODULES=

.PHONY: all help module debian-module install deb tools guest fixtures run test test-host test-guests lint bench soak fuzz clean FORCE
.NOTPARALLEL:
.DELETE_ON_ERROR:

all: module tools

help:
	@echo 'make                  build/oprofile.ko for the stock kernel, and build/bin/oxprof'
	@echo 'make run              profile a compiler in a guest; print a report, write a flame graph'
	@echo 'make module KDIR=DIR  only the module, for your own kernel tree'
	@echo 'make debian-module    only the module, for the running Debian kernel or RELEASE='
	@echo 'make install          what has been built, under PREFIX and DESTDIR'
	@echo 'make deb              the same as a Debian package'
	@echo 'make test             every test but the slow ones of make soak'
	@echo 'make lint             rustfmt, clippy, shellcheck and Sphinx'
	@echo 'make bench [B=NAME]   the benchmarks beside their peers'
	@echo 'make soak             the slow tests of JITs, and 25 minutes of abuse on the debug kernel'
	@echo 'make fuzz             the parsers of streams and recordings under cargo-fuzz'

ifdef KDIR
own := build/module/own-$(shell realpath -m "$(KDIR)" | cksum | cut -d' ' -f1)
module:
	@tools/packaging/check-kernel "$(KDIR)"
	@mkdir -p $(own)
	@$(MAKE) -s -C "$(KDIR)" M="$(CURDIR)" MO="$(CURDIR)/$(own)" modules
	@cp $(own)/oprofile.ko build/
else
module: build/module/stock-x86_64/oprofile.ko
	@cp $< build/
endif

RELEASE ?= $(shell uname -r)

debian-module:
	@tree=$$(tools/packaging/debian-tree "$(RELEASE)") && PATH=/usr/bin:$$PATH $(MAKE) -s module KDIR="$$tree"

# It builds nothing, as it is run with sudo.
install:
	@tools/packaging/install

deb: tools $(if $(wildcard build/oprofile.ko),,module)
	@$(setup)/host deb
	@tools/packaging/deb

flavour = $(firstword $(subst -, ,$*))
machine = $(lastword $(subst -, ,$*))

# The stamp changes with the kernel that the cache holds.
build/module/%/kernel: FORCE
	@mkdir -p $(@D) && $(setup)/kernel $(flavour) $(machine) >$@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@
.PRECIOUS: build/module/%/kernel

build/module/%/oprofile.ko: $(driver-sources) build/module/%/kernel
	@echo 'oxprof: building the module for the $(flavour) $(machine) kernel' >&2
	@$(call kbuild,$(flavour),$(machine),.,$(@D)) modules
	@touch $@

tools:
	@$(setup)/host base
	@test -e build/bin/oxprof || echo 'oxprof: building the tools: about 5 minutes' >&2
	@$(cargo) build --release --workspace $(manifest)
	@$(call stage,tools/target/release,build)

# $(call stage,FROM,PREFIX): lays the tools out as they are installed.
stage = mkdir -p $2/bin $2/lib/oxprof && cp -puf --remove-destination $1/oxprof $2/bin && \
	for library in $(libraries); do \
		test ! -e $1/$$library || cp -puf --remove-destination $1/$$library $2/lib/oxprof; done

# What tools/testing/vm needs.
guest: build/module/$(KERNEL)-$(GUEST_ARCH)/oprofile.ko guest-$(GUEST_ARCH)

guest-x86_64: tools
	@$(call stage,tools/target/release,build/guest/x86_64)

guest-arm64:
	@test -e build/guest/arm64 || echo 'oxprof: building the tools for arm64: about 4 minutes' >&2
	@$(setup)/cargo-arm64 build --quiet --no-default-features -p oxprof -p oxprof-arcs
	@$(call stage,build/cargo-arm64/aarch64-unknown-linux-gnu/release,build/guest/arm64)

# What guest tests need besides: programs to profile, and test-only modules.
workloads = make -s -C tools/testing/workloads GUEST_ARCH=$(GUEST_ARCH) OUT="$(CURDIR)/build/workloads/$(GUEST_ARCH)"
workloads-x86_64 = $(workloads)
workloads-arm64 = $(setup)/toolchain $(workloads) CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++
test-modules := $(patsubst tools/testing/modules/%/Kbuild,%,$(wildcard tools/testing/modules/*/Kbuild))
modules-dir := build/module/$(KERNEL)-$(GUEST_ARCH)

fixtures: $(test-modules:%=$(modules-dir)/test/%/built)
	@mkdir -p build/workloads/$(GUEST_ARCH) && $(workloads-$(GUEST_ARCH))

$(modules-dir)/test/%/built: $(driver-sources) $(modules-dir)/kernel
	@$(call kbuild,$(KERNEL),$(GUEST_ARCH),tools/testing/modules/$*,$(@D)) modules
	@touch $@

# A second oprofile.ko, which drives a model of an AVR32.
ifeq ($(KERNEL),debug)
fixtures: $(modules-dir)/test/avr32/built
$(modules-dir)/test/avr32/built: $(driver-sources) $(modules-dir)/kernel
	@$(call kbuild,$(KERNEL),x86_64,.,$(@D)) OPROFILE_AVR32_MODEL=y modules
	@touch $@
endif

run: all
	@tools/testing/demo/run

test: test-host test-guests

test-host: tools
	@$(setup)/host test
	@$(setup)/toolchain true
	cargo test --release --no-fail-fast --workspace --exclude oxprof-e2e $(manifest)

test-guests: all deb
	@$(setup)/host test
	tools/testing/package-test
	tools/testing/guest-tests stock
	tools/testing/guest-tests stock profile --cpus 1
	tools/testing/guest-tests stock profile --cpus 4
	tools/testing/guest-tests stock safety --suspendable -- --ignored
	tools/testing/guest-tests debug --append kmemleak=on
	tools/testing/guest-tests arm64
	tools/testing/guest-tests arm64 arcs --icount -- known_loops
	tools/testing/guest-tests arm64 arch --cpu-model max,pauth-impdef=on,sve=off -- signed

# KUnit tests are compiled only for the debug kernel, and each architecture only for its own.
lint:
	@$(setup)/host base lint
	cargo fmt --all --check $(manifest)
	rustfmt --check --edition 2024 tools/testing/fuzz/*.rs
	cargo clippy --quiet --workspace --all-targets $(manifest) -- -D warnings
	$(setup)/toolchain rustfmt --check --edition 2021 rust/lib.rs
	$(call kbuild,debug,x86_64,.,build/lint/x86_64) CLIPPY=1 KRUSTFLAGS=-Dwarnings rust/lib.o
	$(call kbuild,debug,x86_64,.,build/lint/avr32) CLIPPY=1 KRUSTFLAGS=-Dwarnings rust/lib.o \
		OPROFILE_AVR32_MODEL=y
	$(call kbuild,stock,arm64,.,build/lint/arm64) CLIPPY=1 KRUSTFLAGS=-Dwarnings rust/lib.o
	$(setup)/toolchain shellcheck -x $(scripts)
	sphinx-build -q -W --keep-going -C -D project=oxprof Documentation build/manual

bench: all
	@$(setup)/host test bench
	@tools/testing/run-benchmarks $(B)

soak: all
	@$(setup)/host test
	tools/testing/guest-tests stock jit -- --ignored --skip python_has_names --nocapture
	OXPROF_SOAK=full tools/testing/guest-tests debug soak --append kmemleak=on --timeout 7200 -- --nocapture

fuzz:
	for target in stream recording; do \
		mkdir -p build/fuzz/$$target && cargo +nightly fuzz run --fuzz-dir tools/testing/fuzz/.cargo-fuzz \
			$$target build/fuzz/$$target -- -max_total_time=60 || exit; done

clean:
	rm -rf build tools/target
