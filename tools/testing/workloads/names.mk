# SPDX-License-Identifier: MIT OR Apache-2.0
# Each build of variant.c is a folder that holds an alpha and an omega.

flags-static := -static
flags-pie := -pie
flags-no-id := -no-pie -Wl,--build-id=none
flags-lld := -fuse-ld=lld
flags-mold := -fuse-ld=mold
flags-far := -no-pie -DFAR -Wl,--section-start=.far=0x800000
flags-library := -shared -fPIC -DLIBRARY

builds := static pie no-id lld mold far library
variants := $(foreach build,$(builds),$(build)/alpha $(build)/omega)
x86_64 += turns $(variants)
arm64 += turns $(filter static/% pie/% library/%,$(variants))

$(addprefix $(OUT)/,$(variants)): variant.c turn.h workload.h
	mkdir -p $(@D)
	$(CC) $(CFLAGS) -DVARIANT=$(@F) $(flags-$(notdir $(@D))) -o $@ $<

x86_64 += elsewhere
$(OUT)/elsewhere: CFLAGS += -fomit-frame-pointer -fno-toplevel-reorder -Wno-unused-but-set-variable
