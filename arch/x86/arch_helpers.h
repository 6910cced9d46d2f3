/* SPDX-License-Identifier: GPL-2.0 */
/* The x86 part of rust/ffi/helpers.c. */

#include <asm/unwind.h>

bool oprofile_user_mode(struct pt_regs *regs) { return user_mode(regs); }
bool oprofile_user_64bit_mode(struct pt_regs *regs) { return user_64bit_mode(regs); }
bool oprofile_unwind_done(struct unwind_state *state) { return unwind_done(state); }
struct pt_regs *oprofile_unwind_regs(struct unwind_state *state, bool *partial) { return unwind_get_entry_regs(state, partial); }

bool oprofile_x86_is_amd(void) { return boot_cpu_data.x86_vendor == X86_VENDOR_AMD; }
u8 oprofile_x86_family(void) { return boot_cpu_data.x86; }
u8 oprofile_x86_model(void) { return boot_cpu_data.x86_model; }
