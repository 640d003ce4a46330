#pragma once

#include <CLI/CLI.hpp>
#include <algorithm>
#include <string>
#include <vector>

namespace expertd {

/// A flag that takes one of `names` and stores the enumerator of that index.
template <class Enum, class Target>
CLI::Option* AddChoice(CLI::App& command, const std::string& flag, Target& target,
                       const auto& names, const std::string& help) {
  const std::vector<std::string> words(names.begin(), names.end());
  const auto store = [&target, words](const std::string& word) {
    target = static_cast<Enum>(std::ranges::find(words, word) - words.begin());
  };
  return command.add_option_function<std::string>(flag, store, help)->check(CLI::IsMember(words));
}

}  // namespace expertd
