#include "cli/serving.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "cli/common/text.h"

namespace expertd::cli {
namespace {

// The working folder is taken off the path, where a file of the user's could hide a module.
constexpr char kProgram[] = R"(
import sys
sys.path = [folder for folder in sys.path if folder]
try:
    from expertd.serving.main import main
except ImportError as error:
    sys.exit(f"expertctl: this command needs expertd's wheel in {sys.executable}: {error}")
sys.exit(main())
)";

}  // namespace

absl::Status RunServing(const ServingOptions& options) {
  const char* named = std::getenv("EXPERTD_PYTHON");
  std::vector<std::string> words = {
      named != nullptr && *named != '\0' ? named : "python3",
      "-c",
      kProgram,
      "--socket=" + options.socket,
      "--name=" + options.name,
      absl::StrCat("--timeout=", absl::ToDoubleSeconds(options.timeout)),
      absl::StrCat("--survive=", options.survive),
      absl::StrCat("--workers=", options.workers),
      options.command};
  words.insert(words.end(), options.words.begin(), options.words.end());
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  execvp(arguments[0], arguments.data());
  const int error = errno;
  return absl::FailedPreconditionError(
      absl::StrCat("cannot run ", Printable(words[0]), ": ", std::strerror(error),
                   "; set EXPERTD_PYTHON to the Python that has expertd's wheel"));
}

}  // namespace expertd::cli
