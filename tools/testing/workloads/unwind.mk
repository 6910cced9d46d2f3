# SPDX-License-Identifier: MIT OR Apache-2.0
all-archs += shapes twins twins-frameless
x86_64 += recorded-jit shapes-32 shapes-musl fibers

# These are built as distributions build programs: optimised, and without frame pointers.
$(OUT)/shapes $(OUT)/recorded-jit: CFLAGS += -O2 -fomit-frame-pointer -Wl,-z,lazy
ifeq ($(GUEST_ARCH),arm64)
$(OUT)/shapes: CFLAGS += -mbranch-protection=standard
endif

# musl has no unwind rules, and this program gets none either.
$(OUT)/shapes-32 $(OUT)/shapes-musl: CFLAGS += -O2 -fomit-frame-pointer
$(OUT)/shapes-32: shapes.c workload.h
	$(CC) $(CFLAGS) -m32 -o $@ $<
$(OUT)/shapes-musl: shapes.c workload.h
	musl-gcc $(CFLAGS) -g0 -static -fno-asynchronous-unwind-tables -o $@ $<
$(OUT)/fibers: fibers.cpp workload.h
	$(CXX) -O2 -o $@ $< -lboost_context

$(OUT)/twins-frameless: twins.c workload.h
	$(CC) $(CFLAGS) -fomit-frame-pointer -o $@ $<

x86_64 += stock-program
$(OUT)/stock-program: stock-program
	cp $< $@
