// SPDX-License-Identifier: MIT OR Apache-2.0

// What hand-written x86 code does with symbols. Each `mov` says which function it is in.

	.text
	.weak weak_alias
	.globl __prefixed, plain
	.type weak_alias, @function
	.type __prefixed, @function
	.type plain, @function
	.type _local_alias, @function
weak_alias: __prefixed: plain: _local_alias: sizeless_alias:
	mov $1, %eax
inner_label:
	mov $1, %eax
	.size weak_alias, . - plain
	.size __prefixed, . - plain
	.size plain, . - plain
	.size _local_alias, . - plain
	// No symbol covers this.
	mov $2, %eax

	.globl sizeless
sizeless:
	mov $3, %eax
.Llocal:
	mov $3, %eax
	// A function whose symbol is gone.
	.cfi_startproc
	mov $4, %eax
	.cfi_endproc
	mov $5, %eax

	.globl framed
framed:
	.cfi_startproc
	mov $6, %eax
	.cfi_endproc
	mov $7, %eax

	.type outer, @function
	.type nested, @function
outer:
	mov $8, %eax
nested:
	mov $9, %eax
	.size nested, . - nested
	mov $8, %eax
	.size outer, . - outer

	.data
datum:	.long 0
	.section .note.GNU-stack, "", @progbits
