# SPDX-License-Identifier: MIT OR Apache-2.0
#
# The programs that guest tests profile. Each `*.mk` adds names to `all-archs`, `x86_64` or
# `arm64`; NAME is built from NAME.c unless it has a rule of its own.

CFLAGS := -O1 -g -Wall -Wextra -Werror -fno-omit-frame-pointer -fno-optimize-sibling-calls -pthread

all:
include $(wildcard *.mk)
all: $(addprefix $(OUT)/,$(all-archs) $($(GUEST_ARCH)))

$(OUT)/%: %.c $(wildcard *.h)
	$(CC) $(CFLAGS) -o $@ $< $(LDLIBS)
