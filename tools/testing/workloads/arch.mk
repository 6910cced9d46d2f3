# SPDX-License-Identifier: MIT OR Apache-2.0
all-archs += frames
x86_64 += frames32 ibs avr32 dcookie kvm-guest
arm64 += split-signed

bare := -static -nostdlib -ffreestanding -fno-pie -no-pie -fno-stack-protector

$(OUT)/frames: frames.c
	$(CC) $(CFLAGS) $(bare) -o $@ $<

$(OUT)/frames32: frames.c
	$(CC) $(CFLAGS) $(bare) -m32 -o $@ $<

# The model of the AVR32 uses this program's addresses, so they must fit in 32 bits.
$(OUT)/avr32: CFLAGS += -fno-pie -no-pie

$(OUT)/split-signed: split.c workload.h
	$(CC) $(CFLAGS) -mbranch-protection=pac-ret+leaf -o $@ $<
