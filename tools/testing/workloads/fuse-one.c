// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Usage: fuse-one FOLDER FILE USER [stall]
 *
 * Mounts a FUSE file system for USER alone, in which every name is FILE, and then serves it in the
 * background. With "stall" it answers only the first request to open a file. It takes the others, so
 * that their callers cannot even be killed. It prints the server's process ID.
 */

#include "workload.h"
#include <errno.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/uio.h>

enum { HOUR = 3600, FILE_NODE = 2 };

static char request[1 << 18] __attribute__((aligned(8))), contents[1 << 20];
static const struct fuse_in_header *const head = (void *)request;
static size_t size;
static int device;

static void reply(int error, const void *body, size_t length)
{
	struct fuse_out_header out = { sizeof(out) + length, -error, head->unique };
	struct iovec parts[] = { { &out, sizeof(out) }, { (void *)body, length } };

	CHECK(writev(device, parts, 2) >= 0 || errno == ENOENT);
}
#define REPLY(type, ...) reply(0, &(struct type){ __VA_ARGS__ }, sizeof(struct type))

/* Like a real server, this one can claim that its files belong to root. */
static struct fuse_attr attributes(uint64_t node)
{
	return (struct fuse_attr){ .ino = node, .size = size, .nlink = 1,
				   .mode = (node == FILE_NODE ? S_IFREG : S_IFDIR) | 0755 };
}

static void answer(int stalls)
{
	const struct fuse_read_in *part = (void *)(head + 1);
	static int opens;
	size_t left;

	switch (head->opcode) {
	case FUSE_INIT:
		REPLY(fuse_init_out, .major = 7, .minor = 31, .max_write = 4096);
		break;
	case FUSE_LOOKUP:
		REPLY(fuse_entry_out, .nodeid = FILE_NODE, .entry_valid = HOUR, .attr_valid = HOUR,
		      .attr = attributes(FILE_NODE));
		break;
	case FUSE_GETATTR:
		REPLY(fuse_attr_out, .attr_valid = HOUR, .attr = attributes(head->nodeid));
		break;
	case FUSE_OPEN:
		if (!stalls || opens++ == 0)
			REPLY(fuse_open_out, .open_flags = FOPEN_KEEP_CACHE);
		break;
	case FUSE_READ:
		left = part->offset < size ? size - part->offset : 0;
		reply(0, contents + size - left, left < part->size ? left : part->size);
		break;
	case FUSE_FORGET:
	case FUSE_BATCH_FORGET:
	case FUSE_INTERRUPT:
		break;
	default:
		reply(ENOSYS, NULL, 0);
	}
}

int main(int argc, char **argv)
{
	char options[128];
	pid_t server;

	CHECK(argc >= 4);
	CHECK((ssize_t)(size = read(open(argv[2], O_RDONLY), contents, sizeof(contents))) > 0);
	CHECK((device = open("/dev/fuse", O_RDWR)) >= 0);
	snprintf(options, sizeof(options), "fd=%d,rootmode=40000,user_id=%s,group_id=%s", device, argv[3], argv[3]);
	CHECK(mount("fuse-one", argv[1], "fuse", 0, options) == 0);
	CHECK((server = fork()) >= 0);
	if (server > 0)
		return printf("%d\n", server) < 0;
	close(STDOUT_FILENO);
	close(STDERR_FILENO);
	while (read(device, request, sizeof(request)) > 0 || errno == ENOENT)
		answer(argc > 4);
	return 0;
}
