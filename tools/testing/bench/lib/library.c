// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Usage: library ROUNDS
 *
 * Spends its time in the C library: formatting, parsing, allocating, sorting and matching.
 */

#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORDS 1000

static int compare(const void *a, const void *b)
{
	return strcmp(*(char *const *)a, *(char *const *)b);
}

int main(int argc, char **argv)
{
	double sum = 0;
	regex_t pattern;

	if (argc != 2 || regcomp(&pattern, "[0-9]+[.](1|23)+[0-9]* [a-f]+", REG_EXTENDED))
		return 2;
	for (int round = atoi(argv[1]); round > 0; round--) {
		char *words[WORDS], text[64];

		for (int index = 0; index < WORDS; index++) {
			snprintf(text, sizeof(text), "%f %x", rand() / 977.0, rand());
			words[index] = strdup(text);
		}
		qsort(words, WORDS, sizeof(*words), compare);
		for (int index = 0; index < WORDS; index++) {
			sum += strtod(words[index], NULL) + regexec(&pattern, words[index], 0, NULL, 0);
			free(words[index]);
		}
	}
	printf("%f\n", sum);
	return 0;
}
