# SPDX-License-Identifier: MIT OR Apache-2.0
all-archs += split
x86_64 += syscalls holder cost
