# SPDX-License-Identifier: MIT OR Apache-2.0
all-archs += split run-until
x86_64 += syscalls holder cost brief-threads periodic

# Linked statically, so that a short run samples the same files as a long one, and so has the same
# one-time costs.
$(OUT)/cost: LDLIBS := -static
