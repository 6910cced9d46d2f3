/* SPDX-License-Identifier: (GPL-2.0 WITH Linux-syscall-note) OR MIT */
/*
 * The ioctls of the files "stream" and "buffer" in oprofilefs.
 *
 * A cookie is the number by which a stream refers to one version of one file.
 * Documentation/ABI/oprofilefs.rst describes the requests and their errors.
 */
#ifndef _UAPI_LINUX_OPROFILE_H
#define _UAPI_LINUX_OPROFILE_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define OPROFILE_IOC_MAGIC 0xBC

/* The argument is a cookie. Returns a read-only descriptor of its file. */
#define OPROFILE_IOC_OPEN_COOKIE	_IO(OPROFILE_IOC_MAGIC, 1)
/* The argument is a cookie. Fails with ESTALE if its file may have changed. */
#define OPROFILE_IOC_CHECK_COOKIE	_IO(OPROFILE_IOC_MAGIC, 2)
/* The argument is a cookie. The driver drops its reference to the file. */
#define OPROFILE_IOC_RELEASE_COOKIE	_IO(OPROFILE_IOC_MAGIC, 3)
/*
 * The argument points at a struct oprofile_unwind_table. That has no fixed
 * size, so the request number encodes none.
 */
#define OPROFILE_IOC_LOAD_TABLE		_IO(OPROFILE_IOC_MAGIC, 4)
/* The argument is a cookie. Returns an O_PATH descriptor of its file. */
#define OPROFILE_IOC_LOCATE_COOKIE	_IO(OPROFILE_IOC_MAGIC, 5)
/*
 * The argument points at __u32 words: a count of at most 16384, and that many
 * cookies in rising order. Their files get new cookies when they are sampled.
 */
#define OPROFILE_IOC_FORGET_COOKIES	_IO(OPROFILE_IOC_MAGIC, 6)
/*
 * The argument points at three __u64 from a task record: the pid, the start
 * time and the exec count. That program's generated code keeps frame pointers.
 */
#define OPROFILE_IOC_TRUST_FRAMES	_IO(OPROFILE_IOC_MAGIC, 7)
/* The argument points at a struct oprofile_probe. Returns its event number. */
#define OPROFILE_IOC_ADD_PROBE		_IO(OPROFILE_IOC_MAGIC, 8)
/* The argument points at a struct oprofile_scope. */
#define OPROFILE_IOC_ADD_SCOPE		_IO(OPROFILE_IOC_MAGIC, 9)

#define OPROFILE_PROBE_EVENT	1
#define OPROFILE_PROBE_KERNEL	2
#define OPROFILE_PROBE_USER	3

/**
 * struct oprofile_probe - something in software whose hits are sampled
 * @kind: one of OPROFILE_PROBE_*
 * @period: the hits on one CPU from one sample to the next
 * @fd: an open perf event for EVENT, and the probed file for USER
 * @argument: the address of a function's name for KERNEL, and the file offset
 *            of an instruction for USER
 */
struct oprofile_probe {
	__u64 kind;
	__u64 period;
	__u64 fd;
	__u64 argument;
};

#define OPROFILE_SCOPE_PROCESS	1
#define OPROFILE_SCOPE_THREAD	2
#define OPROFILE_SCOPE_USER	3
#define OPROFILE_SCOPE_CGROUP	4

/**
 * struct oprofile_scope - tasks that are to be sampled
 * @kind: one of OPROFILE_SCOPE_*
 * @id: the ID of the process, the thread, the user or the cgroup
 */
struct oprofile_scope {
	__u64 kind;
	__u64 id;
};

/**
 * struct oprofile_unwind_row - how to find the caller of a range of code
 * @start: the file offset from which the row holds, up to the next row's
 * @offset: added to the register @base to give the canonical frame address
 * @link: leads to the return address, in the way that @form selects
 * @slots: where the caller's frame pointer and one more register are saved
 * @base: a DWARF register number
 * @form: the kind of rule in bits 0-3, and the meanings of @slots above them
 *
 * Documentation/ABI/unwind-tables.rst lists the forms.
 */
struct oprofile_unwind_row {
	__u32 start;
	__s32 offset;
	__s32 link;
	__s8 slots[2];
	__u8 base;
	__u8 form;
};

/**
 * struct oprofile_unwind_table - the unwind table of one file
 * @cookie: the file's cookie
 * @count: the number of rows
 * @rows: the rows, in rising order of their starts
 */
struct oprofile_unwind_table {
	__u64 cookie;
	__u64 count;
	struct oprofile_unwind_row rows[];
};

#endif /* _UAPI_LINUX_OPROFILE_H */
