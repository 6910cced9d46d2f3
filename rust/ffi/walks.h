/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The two innermost loops of a stack walk, which are part of helpers.c. rust/sys/walks.rs wraps them.
 *
 * They are in C because each needs all its reads within one user access. Rust has no way to catch a
 * fault, and a call for each word doubles the instructions and repeats a slow STAC and CLAC.
 *
 * Each loop takes only the steps in which nothing is unusual, and stops before any other. It returns
 * the address of the next call if it has stopped because no span holds that call, and otherwise 0.
 */

enum { OPROFILE_SPANS = 8, OPROFILE_STEP_BITS = 13 };

/* The calls that return to the len addresses from start on have frames that count up from first. */
struct oprofile_span { u64 start, len, first; };

/*
 * What a step's CFA counts from. OPROFILE_FROM_RECORD is the commonest case of OPROFILE_FROM_POINTER, in
 * which the CFA lies just above the saved frame pointer and the return address.
 */
enum { OPROFILE_FROM_SP, OPROFILE_FROM_POINTER, OPROFILE_FROM_RECORD };

/*
 * How to step from a frame. The CFA is size above the register that base names. The return
 * address and the saved frame pointer lie link and pointer bytes from the CFA, and the other followed
 * register lies other words from it. A register with the distance 0 is not saved.
 */
struct oprofile_step {
	u64 frame;
	u16 size;
	s16 link, pointer;
	s8 other;
	u8 base;
};

struct oprofile_walk {
	/* The latest frame, its registers, and the place where its other followed register is saved. */
	u64 frame, sp, pointer, other;
	/* Where the stack ends, and the bits of a saved return address that are its address. */
	u64 end, address_mask;
	/* The next frame is stored at out, unless that is out_end. */
	u64 *out, *out_end;
	/* The span of the latest frame, and all that are known, which is at least one. */
	struct oprofile_span span;
	size_t spans_len;
	struct oprofile_span spans[OPROFILE_SPANS];
};

static __always_inline size_t step_index(u64 frame)
{
	return (u32)frame * 0x9e3779b9u >> (32 - OPROFILE_STEP_BITS);
}

size_t oprofile_step_index(u64 frame) { return step_index(frame); }

static __always_inline u64 plain_address(const struct oprofile_walk *walk, u64 word)
{
	return IS_ENABLED(CONFIG_X86) ? word : word & walk->address_mask;
}

/* Finds the frame of the call that returns to pc. */
static __always_inline bool find_frame(struct oprofile_walk *walk, u64 pc, u64 *frame)
{
	u64 offset = pc - walk->span.start;

	if (unlikely(offset >= walk->span.len)) {
		const struct oprofile_span *span = walk->spans, *end = span + walk->spans_len;

		while ((offset = pc - span->start) >= span->len)
			if (++span == end)
				return false;
		/* Assigning the whole structure could call memcpy(), which a user access forbids. */
		walk->span.start = span->start;
		walk->span.len = span->len;
		walk->span.first = span->first;
	}
	*frame = walk->span.first + offset;
	return true;
}

/* A frame pointer with any of these bits is misaligned, or so high that a sum could overflow. */
#define BAD_POINTER_BITS (1ull << 63 | 7)

/* Follows frame pointers, each of which points at the next and then at a return address. */
u64 oprofile_follow_pointers(struct oprofile_walk *walk)
{
	u64 __user *stack = (u64 __user *)walk->sp;
	u64 pointer = walk->pointer, last = walk->end - 16, *out = walk->out, wanted = 0;

	if (pointer < walk->sp || walk->end - walk->sp < 16)
		return 0;
	scoped_user_read_access_size(stack, walk->end - walk->sp, done) {
		while (out != walk->out_end && pointer <= last && pointer % 8 == 0) {
			/* The mask keeps a mispredicted branch from reading the kernel's memory. */
			u64 __user *record = mask_user_address((u64 __user *)pointer);
			u64 next, pc, frame;

			unsafe_get_user(next, record, done);
			unsafe_get_user(pc, record + 1, done);
			if (unlikely(next < pointer + 16))
				break;
			pc = plain_address(walk, pc);
			if (unlikely(!find_frame(walk, pc, &frame))) {
				wanted = pc ? pc - 1 : 0;
				break;
			}
			*out++ = frame;
			pointer = next;
		}
	}
done:
	walk->pointer = pointer;
	walk->out = out;
	return wanted;
}

/* Takes the steps that the direct-mapped cache has for the frames. */
u64 oprofile_take_steps(struct oprofile_walk *walk, const struct oprofile_step *cache)
{
	u64 __user *stack = (u64 __user *)walk->sp;
	u64 frame = walk->frame, sp = walk->sp, pointer = walk->pointer, *out = walk->out, wanted = 0;

	scoped_user_read_access_size(stack, walk->end - sp, done) {
		while (out != walk->out_end) {
			const struct oprofile_step *step = &cache[step_index(frame)];
			u64 next = pointer, pc;
			char __user *cfa;

			if (unlikely(step->frame != frame))
				break;
			if (step->base != OPROFILE_FROM_SP && unlikely(pointer < sp || pointer & BAD_POINTER_BITS))
				break;
			/* The masks keep a mispredicted branch from reading the kernel's memory. */
			if (step->base == OPROFILE_FROM_RECORD) {
				cfa = mask_user_address((char __user *)pointer + 16);
				if (unlikely((u64)cfa >= walk->end))
					break;
				unsafe_get_user(pc, (u64 __user *)cfa - 1, done);
				unsafe_get_user(next, (u64 __user *)cfa - 2, done);
			} else {
				u64 base = likely(step->base == OPROFILE_FROM_SP) ? sp : pointer;

				cfa = mask_user_address((char __user *)base + step->size);
				if (unlikely((u64)cfa >= walk->end))
					break;
				unsafe_get_user(pc, (u64 __user *)(cfa + step->link), done);
				if (step->pointer)
					unsafe_get_user(next, (u64 __user *)(cfa + step->pointer), done);
			}
			pc = plain_address(walk, pc);
			if (unlikely(!find_frame(walk, pc, &frame))) {
				wanted = pc ? pc - 1 : 0;
				break;
			}
			*out++ = frame;
			sp = (u64)cfa;
			pointer = next;
			if (step->other)
				walk->other = sp + 8 * step->other;
		}
	}
done:
	walk->frame = frame;
	walk->sp = sp;
	walk->pointer = pointer;
	walk->out = out;
	return wanted;
}
