// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * twins: two call paths take turns every few microseconds, until the program is killed.
 *
 * The paths have frames of equal sizes, and share the functions in their middle, so a walk finds the
 * same frames at the same places there. Only the leaf shows which path is the true one.
 */

#include "workload.h"

typedef void leaf_t(void);

FUNCTION void under_left(void) { SPIN(1500); }
FUNCTION void under_right(void) { SPIN(1500); }

FUNCTION void inner(leaf_t *leaf) { leaf(); }
FUNCTION void middle(leaf_t *leaf) { inner(leaf); }

FUNCTION void left(void) { middle(under_left); }
FUNCTION void right(void) { middle(under_right); }

int main(void)
{
	static leaf_t *volatile const paths[] = { left, right };

	/* Both paths are called from one place, so their outer frames are equal too. */
	for (unsigned int turn = 0;; turn++)
		paths[turn % 2]();
}
