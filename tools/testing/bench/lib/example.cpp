// SPDX-License-Identifier: MIT OR Apache-2.0
// Something for a compiler to chew on: counts the words of its input, the commonest first.

#include <algorithm>
#include <iostream>
#include <map>
#include <string>
#include <vector>

int main()
{
	std::map<std::string, int> counts;
	for (std::string word; std::cin >> word;)
		counts[word]++;

	std::vector<std::pair<std::string, int>> ranked(counts.begin(), counts.end());
	std::stable_sort(ranked.begin(), ranked.end(), [](auto &a, auto &b) { return a.second > b.second; });
	for (auto &[word, count] : ranked)
		std::cout << count << ' ' << word << '\n';
}
