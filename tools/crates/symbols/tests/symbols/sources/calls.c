// SPDX-License-Identifier: MIT OR Apache-2.0

// Each own_NAME calls NAME, in another file, through a stub.

void first(void), second(void), third(void);

void own_first(void) { first(); }
void own_second(void) { second(); }
void own_third(void) { third(); }

// A function whose address is taken is called through .plt.got.
void *address(void) { return second; }
