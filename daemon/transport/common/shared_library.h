#pragma once

#include <dlfcn.h>

#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace expertd {

/// A library that is loaded when a group first needs it, and stays. The daemon starts without it.
class SharedLibrary {
 public:
  /// `file` is as for dlopen. If it cannot be loaded, the error has `title` before the cause and
  /// `advice` behind it.
  SharedLibrary(std::string file, absl::string_view title, absl::string_view advice)
      : file_(std::move(file)), handle_(dlopen(file_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ != nullptr) return;
    status_ =
        absl::FailedPreconditionError(absl::StrCat("cannot load ", title, ": ", dlerror(), advice));
  }
  /// `package` is the Debian package that has it.
  SharedLibrary(const char* file, const char* package)
      : SharedLibrary(file, absl::StrCat(file, " (package ", package, ")"), "") {}

  /// For a library that proves to be the wrong one.
  void Unload() { dlclose(std::exchange(handle_, nullptr)); }

  template <class Function>
  void Find(const char* name, Function*& function) {
    if (handle_ != nullptr) function = reinterpret_cast<Function*>(dlsym(handle_, name));
    if (function != nullptr) return;
    status_.Update(absl::FailedPreconditionError(absl::StrCat(file_, " has no ", name)));
  }

  /// The first thing that went wrong.
  const absl::Status& status() const { return status_; }

 private:
  std::string file_;
  void* handle_;
  absl::Status status_;
};

/// The process's one table of a library's functions, which `find` fills in on the first call.
template <class Table>
absl::StatusOr<const Table*> LoadOnce(absl::Status (*find)(Table&)) {
  static Table table;
  static const absl::Status status = find(table);
  EXPERTD_RETURN_IF_ERROR(status);
  return &table;
}

}  // namespace expertd
