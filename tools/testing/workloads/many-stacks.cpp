// SPDX-License-Identifier: MIT OR Apache-2.0

// Spends the given CPU seconds in the C++ library's sorting, maps and regular expressions, whose
// recursion gives deep and varied stacks.

#include <algorithm>
#include <cstdlib>
#include <ctime>
#include <map>
#include <random>
#include <regex>
#include <string>
#include <vector>

using Words = std::vector<std::string>;

[[gnu::noinline]] static Words invent(std::mt19937 &random)
{
	Words words(2000);
	for (auto &word : words)
		std::generate_n(std::back_inserter(word), 3 + random() % 9,
				[&] { return 'a' + random() % 6; });
	return words;
}

[[gnu::noinline]] static size_t count_distinct(const Words &words)
{
	std::map<std::string, int> counts;
	for (const auto &word : words)
		counts[word]++;
	return counts.size();
}

[[gnu::noinline]] static size_t count_matches(const Words &words)
{
	const std::regex pattern("(a|b|cd?)+[d-f]*(ab|.)?");
	return std::count_if(words.begin(), words.end(), [&](const auto &word) {
		return std::regex_match(word, pattern);
	});
}

int main(int argc, char **argv)
{
	const double seconds = argc > 1 ? std::atof(argv[1]) : 1;
	std::mt19937 random(1);
	size_t sum = 0;
	while (std::clock() < seconds * CLOCKS_PER_SEC) {
		Words words = invent(random);
		sum += count_distinct(words) + count_matches(words);
		std::sort(words.begin(), words.end());
	}
	return sum == 0;
}
