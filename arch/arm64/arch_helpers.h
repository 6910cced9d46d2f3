/* SPDX-License-Identifier: GPL-2.0 */
/* The arm64 part of rust/ffi/helpers.c. */

bool oprofile_user_mode(const struct pt_regs *regs) { return user_mode(regs); }
bool oprofile_compat_user_mode(const struct pt_regs *regs) { return compat_user_mode(regs); }
u64 oprofile_strip_user_pac(u64 address) { return ptrauth_strip_user_insn_pac(address); }
bool oprofile_has_pseudo_nmi(void) { return system_uses_irq_prio_masking(); }
