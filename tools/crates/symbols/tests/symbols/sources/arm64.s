// SPDX-License-Identifier: MIT OR Apache-2.0

// Each own_NAME calls NAME through a stub, and has data among its instructions.

	.macro caller name
	.globl own_\name
	.type own_\name, %function
own_\name:
	.cfi_startproc
	bl \name
	b 1f
	.word 0x12345678
1:	add x0, x0, #1
	ret
	.cfi_endproc
	.endm

	.text
	caller first
	.size own_first, . - own_first
	caller second
	caller third
