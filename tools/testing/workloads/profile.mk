# SPDX-License-Identifier: MIT OR Apache-2.0
all-archs += split
x86_64 += syscalls holder cost

# One file, so that a short run has all the one-time costs of a long one.
$(OUT)/cost: LDLIBS := -static
