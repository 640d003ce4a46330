// usage: with-ipc-lock COMMAND [ARGUMENT...]
//
// Runs a command with IPC_LOCK as an ambient capability, and with the container's whole
// environment.
//
// A container that is not root and has no_new_privs gets a capability only through the file of its
// very first program, so no shell may come before this one. For such a file glibc removes
// LD_LIBRARY_PATH, LD_PRELOAD, TMPDIR and others from the environment, and setpriv would pass that
// loss on. The kernel still has the environment as it was given.

#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

namespace {

/// Only a capability that is inheritable can become ambient.
bool MakeIpcLockAmbient() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  if (syscall(SYS_capget, &header, sets.data()) != 0) return false;
  sets[CAP_TO_INDEX(CAP_IPC_LOCK)].inheritable |= CAP_TO_MASK(CAP_IPC_LOCK);
  return syscall(SYS_capset, &header, sets.data()) == 0 &&
         prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, CAP_IPC_LOCK, 0, 0) == 0;
}

int Fail(const char* what, const char* object) {
  const char* why = std::strerror(errno);
  std::cerr << "with-ipc-lock: cannot " << what << " " << object << ": " << why << "\n";
  return 1;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) {
    std::cerr << "usage: with-ipc-lock COMMAND [ARGUMENT...]\n";
    return 2;
  }
  if (!MakeIpcLockAmbient()) {
    return Fail("pass on", "IPC_LOCK, which needs this to be the container's first program");
  }

  // The files in /proc of a process that is not dumpable belong to root.
  prctl(PR_SET_DUMPABLE, 1);
  std::vector<std::string> entries;
  {
    std::ifstream file("/proc/self/environ");
    if (!file) return Fail("read", "/proc/self/environ");
    for (std::string entry; std::getline(file, entry, '\0');) entries.push_back(entry);
  }
  std::vector<char*> environment(entries.size() + 1, nullptr);
  for (size_t i = 0; i < entries.size(); ++i) environment[i] = entries[i].data();
  execvpe(argv[1], argv + 1, environment.data());
  return Fail("run", argv[1]);
}
