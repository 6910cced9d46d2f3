// SPDX-License-Identifier: MIT OR Apache-2.0
// A small search engine for `make run` to profile. It writes documents to files, indexes them,
// and answers queries, so that the picture has the program, its libraries and the kernel in it.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <numeric>
#include <random>
#include <string>
#include <unordered_map>
#include <vector>

// Keeps each step a frame of its own in the picture.
#define STEP __attribute__((noipa))

struct Posting {
	int document;
	int count;
};
struct Index : std::unordered_map<std::string, std::vector<Posting>> {};
struct Words : std::vector<std::string> {};
struct Scores : std::vector<std::pair<double, int>> {};

constexpr int documents = 200;
static std::minstd_rand dice;

STEP std::string invent_word()
{
	static const char *syllables[] = { "ka", "lo", "mi", "nu", "pre", "sa", "tor", "vin" };
	std::string word;
	do
		word += syllables[dice() % 8];
	while (dice() % 5 < 3);
	return word;
}

STEP void write_document(const char *path)
{
	std::ofstream file(path);
	for (int word = 0; word < 300; word++)
		file << invent_word() << ' ';
}

STEP Words read_words(const char *path)
{
	std::ifstream file(path);
	Words words;
	for (std::string word; file >> word;)
		words.push_back(word);
	return words;
}

STEP void add_postings(Index &index, const Words &words, int document)
{
	for (auto &word : words) {
		auto &postings = index[word];
		if (postings.empty() || postings.back().document != document)
			postings.push_back({ document, 0 });
		postings.back().count++;
	}
}

STEP void build_index(Index &index, const char *path)
{
	for (int document = 0; document < documents; document++) {
		write_document(path);
		add_postings(index, read_words(path), document);
		std::remove(path);
	}
}

STEP int edit_distance(const std::string &a, const std::string &b)
{
	std::vector<int> row(b.size() + 1);
	std::iota(row.begin(), row.end(), 0);
	for (char letter : a) {
		int diagonal = row[0]++;
		for (size_t at = 1; at < row.size(); at++) {
			int best = std::min({ row[at] + 1, row[at - 1] + 1, diagonal + (letter != b[at - 1]) });
			diagonal = row[at];
			row[at] = best;
		}
	}
	return row.back();
}

STEP std::string correct_spelling(const Index &index, const std::string &typed)
{
	std::pair<int, const std::string *> best(1000, &typed);
	for (auto &entry : index)
		best = std::min(best, { edit_distance(typed, entry.first), &entry.first });
	return *best.second;
}

STEP void score_documents(const Index &index, const std::string &word, Scores &scores)
{
	auto &postings = index.at(word);
	for (auto [document, count] : postings)
		scores[document].first -= std::log1p(count) * std::log(1.0 * documents / postings.size());
}

STEP int rank_documents(Scores &scores)
{
	std::sort(scores.begin(), scores.end());
	return scores[0].second;
}

STEP int answer_query(const Index &index)
{
	Scores scores;
	for (int document = 0; document < documents; document++)
		scores.push_back({ 0, document });
	for (int term = 0; term < 2; term++) {
		std::string word = invent_word().substr(0, 7);
		score_documents(index, index.count(word) ? word : correct_spelling(index, word), scores);
	}
	return rank_documents(scores);
}

int main()
{
	auto end = std::chrono::steady_clock::now() + std::chrono::seconds(5);
	long answers = 0;
	while (std::chrono::steady_clock::now() < end) {
		Index index;
		build_index(index, "/tmp/document");
		for (int query = 0; query < 30; query++)
			answers += answer_query(index) >= 0;
	}
	std::printf("answered %ld queries\n", answers);
}
