# SPDX-License-Identifier: MIT OR Apache-2.0
all-archs += shapes
x86_64 += recorded-jit

# These are built as distributions build programs: optimised, and without frame pointers.
$(OUT)/shapes $(OUT)/recorded-jit: CFLAGS += -O2 -fomit-frame-pointer -Wl,-z,lazy
ifeq ($(GUEST_ARCH),arm64)
$(OUT)/shapes: CFLAGS += -mbranch-protection=standard
endif

x86_64 += stock-program
$(OUT)/stock-program: stock-program
	cp $< $@
