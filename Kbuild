# SPDX-License-Identifier: GPL-2.0

# Inside a kernel tree, Kconfig decides whether the module is built. Outside one, it always is.
ifdef KBUILD_EXTMOD
CONFIG_OPROFILE := m
endif

obj-$(CONFIG_OPROFILE) := oprofile.o
oprofile-y := rust/lib.o rust/ffi/helpers.o

ccflags-y := -I$(src)/include/uapi -I$(src)/arch/$(SRCARCH)
CFLAGS_rust/ffi/helpers.o := -Wno-missing-prototypes -Wno-missing-declarations
# The helpers wrap inline functions, which ftrace would not see either.
CFLAGS_REMOVE_rust/ffi/helpers.o := $(CC_FLAGS_FTRACE)
RUSTFLAGS_rust/lib.o := --crate-name oprofile --cfg linux_$(VERSION)_$(PATCHLEVEL)

# For tests only: sample through the AVR32 source, on a model of its hardware.
ifdef OPROFILE_AVR32_MODEL
RUSTFLAGS_rust/lib.o += --cfg oprofile_avr32_model
endif

# Kbuild keeps its own bindgen rule private. libclang rejects many of GCC's flags, so it gets only
# those that decide what the headers mean.
bindgen_target_x86 := x86_64-linux-gnu
bindgen_target_arm64 := aarch64-linux-gnu
bindgen_c_flags = -w --target=$(bindgen_target_$(SRCARCH)) -fno-builtin -D__BINDGEN__ \
	$(subst -include@,-include ,$(filter -Wp% -I% -D% -include@% -nostdinc -std=% -fms-% \
		-funsigned-char -fshort-wchar,$(subst -include ,-include@,$(c_flags))))
allowlists := $(src)/rust/ffi/allowlist $(src)/arch/$(SRCARCH)/allowlist

quiet_cmd_bindgen = BINDGEN $@
      cmd_bindgen = $(BINDGEN) $< $(shell sed -n "/^--/s/ \(.*\)/ '\1'/p" $(allowlists)) \
		--no-recursive-allowlist \
		--rust-target 1.85 --use-core --ctypes-prefix kernel::ffi --with-derive-default \
		--default-non-copy-union-style manually_drop --no-layout-tests --no-doc-comments \
		--no-debug '.*' -o $@ -- $(bindgen_c_flags) -DMODULE

targets += rust/ffi/generated.rs
$(obj)/rust/ffi/generated.rs: $(src)/rust/ffi/helpers.c $(allowlists) FORCE
	$(call if_changed_dep,bindgen)

$(obj)/rust/lib.o: export OPROFILE_BINDINGS := $(abspath $(obj))/rust/ffi/generated.rs
$(obj)/rust/lib.o: $(obj)/rust/ffi/generated.rs

# With OPROFILE_RUSTDOC=y, building the crate also leaves its documentation in rust/doc.
quiet_cmd_rustdoc = RUSTDOC $<
      cmd_rustdoc = RUST_MODFILE=oprofile $(RUSTDOC) $(filter-out --remap-path-%,$(rust_flags)) \
		--crate-name oprofile -Zunstable-options -Zcrate-attr=no_std \
		-Zcrate-attr='feature($(rust_allowed_features))' \
		$(addprefix --extern ,kernel pin_init zerocopy zerocopy_derive) -L $(objtree)/rust \
		--sysroot=/dev/null --document-private-items -Arustdoc::private_intra_doc_links -o $@ $<

$(obj)/rust/doc: $(src)/rust/lib.rs $(obj)/rust/ffi/generated.rs FORCE
	$(call cmd,rustdoc)

$(obj)/rust/lib.o: | $(if $(OPROFILE_RUSTDOC),$(obj)/rust/doc)
