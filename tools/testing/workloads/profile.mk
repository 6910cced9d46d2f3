# SPDX-License-Identifier: MIT OR Apache-2.0
all-archs += split run-until
x86_64 += syscalls holder cost stopwatch brief-threads periodic
all-archs += waits hits
x86_64 += server
