// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * A small search engine for `make run` to profile. It writes documents to files, indexes them and
 * answers queries, so that the picture shows the program, the C library and the kernel.
 */

#include <err.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* Keeps each step a frame of its own in the picture. */
#define STEP __attribute__((noipa)) static

enum { DOCUMENTS = 40, WORDS = 3000, BUCKETS = 1024, LONGEST = 32, SECONDS = 4 };

struct term {
	struct term *next;
	char word[LONGEST];
	int counts[DOCUMENTS];
};

struct hit {
	double score;
	int document;
};

static struct term *buckets[BUCKETS];

STEP void invent_word(char *word)
{
	static const char *syllables[] = { "ka", "lo", "mi", "nu", "pre", "sa", "tor", "vin" };

	*word = 0;
	for (int left = 1 + rand() % 4; left > 0; left--)
		strcat(word, syllables[rand() % 8]);
}

STEP void write_document(FILE *file)
{
	char word[LONGEST];

	for (int left = WORDS; left > 0; left--) {
		invent_word(word);
		fprintf(file, "%s ", word);
	}
	rewind(file);
}

/* Returns the link that leads to the term of `word`, or that would. */
STEP struct term **look_up(const char *word)
{
	unsigned hash = 0;
	struct term **link;

	for (const char *letter = word; *letter; letter++)
		hash = hash * 31 + *letter;
	for (link = &buckets[hash % BUCKETS]; *link && strcmp((*link)->word, word);)
		link = &(*link)->next;
	return link;
}

STEP void index_document(FILE *file, int document)
{
	for (char word[LONGEST]; fscanf(file, "%31s", word) == 1;) {
		struct term **link = look_up(word);

		if (!*link && !(*link = calloc(1, sizeof(**link))))
			err(1, "calloc");
		strcpy((*link)->word, word);
		(*link)->counts[document]++;
	}
}

STEP void build_index(void)
{
	for (int document = 0; document < DOCUMENTS; document++) {
		FILE *file = tmpfile();

		if (!file)
			err(1, "tmpfile");
		write_document(file);
		index_document(file, document);
		fclose(file);
	}
}

STEP int edit_distance(const char *typed, const char *word)
{
	int row[LONGEST], length = strlen(word);

	for (int at = 0; at <= length; at++)
		row[at] = at;
	for (; *typed; typed++) {
		for (int at = 1, diagonal = row[0]++; at <= length; at++) {
			int gap = 1 + (row[at] < row[at - 1] ? row[at] : row[at - 1]);
			int change = diagonal + (*typed != word[at - 1]);

			diagonal = row[at];
			row[at] = gap < change ? gap : change;
		}
	}
	return row[length];
}

STEP struct term *correct_spelling(const char *typed)
{
	struct term *best = NULL;
	int least = LONGEST;

	for (int bucket = 0; bucket < BUCKETS; bucket++) {
		for (struct term *term = buckets[bucket]; term; term = term->next) {
			int distance = edit_distance(typed, term->word);

			if (distance < least)
				least = distance, best = term;
		}
	}
	return best;
}

static int by_score(const void *a, const void *b)
{
	const struct hit *first = a, *second = b;

	return (first->score < second->score) - (first->score > second->score);
}

STEP int rank_documents(const struct term *term)
{
	struct hit hits[DOCUMENTS];

	for (int document = 0; document < DOCUMENTS; document++)
		hits[document] = (struct hit){ log1p(term->counts[document]), document };
	qsort(hits, DOCUMENTS, sizeof(*hits), by_score);
	return hits[0].document;
}

STEP long answer_queries(void)
{
	long answers = 0;

	for (char word[LONGEST]; answers < 2000;) {
		struct term *term;

		invent_word(word);
		if (rand() % 100 == 0)
			word[1] = 'x';
		term = *look_up(word);
		answers += rank_documents(term ? term : correct_spelling(word)) >= 0;
	}
	return answers;
}

int main(void)
{
	long answers = 0;

	for (time_t end = time(NULL) + SECONDS; time(NULL) < end;) {
		build_index();
		answers += answer_queries();
	}
	printf("answered %ld queries\n", answers);
	return 0;
}
