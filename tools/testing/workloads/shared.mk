# SPDX-License-Identifier: MIT OR Apache-2.0
# What other users do on a shared machine.
x86_64 += fuse-one unruly
