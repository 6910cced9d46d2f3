# SPDX-License-Identifier: MIT OR Apache-2.0
#
# These are built here only for arm64. The host's tests build their own, with several compilers.
arm64 += $(addprefix arcs-,calls threads forks ends signals jumps contexts costs exceptions inlined_throw)

arcs-flags := -O2 -pthread -finstrument-functions -mbranch-protection=standard

$(OUT)/arcs-%: arcs/%.c arcs/expect.h
	$(CC) $(arcs-flags) -o $@ $<

$(OUT)/arcs-%: arcs/%.cc arcs/expect.h
	$(CXX) $(arcs-flags) -o $@ $<
