// Text for a terminal.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace expertd::cli {

/// Escapes backslashes and the control characters of UTF-8 `text`, so that a name which a user
/// chose can neither start a line nor command the terminal.
std::string Printable(std::string_view text);

/// The same for a daemon's sentence, in which names are escaped already: backslashes stay.
std::string PrintableMessage(std::string_view text);

/// An enumerator without its prefix: "RANK_STATE_ENGINE_LOST" becomes "engine lost".
std::string Word(const std::string& enumerator, std::string_view prefix);

/// As in "1.5 GiB".
std::string FormatBytes(uint64_t bytes);

/// Lines up the cells of each column, and ends each row with a newline.
std::string FormatTable(const std::vector<std::vector<std::string>>& rows,
                        std::string_view indent = {});

}  // namespace expertd::cli
