// Sockets of another user's, which only root can make.
#pragma once

#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <string>
#include <thread>

#include "base/fd.h"

namespace expertd::test {

constexpr uid_t kStranger = 41'000;

/// Listens at `path` as `user` would, in place of what is there. Not valid after an error.
inline Fd ListenAs(uid_t user, const std::string& path, int type = SOCK_STREAM) {
  Fd fd(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  unlink(path.c_str());
  bool listens = bind(fd.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0 &&
                 chown(path.c_str(), user, user) == 0;
  // The bare system call changes the user of one thread, where the C library's changes all.
  std::thread([&] {
    listens = listens && syscall(SYS_setresuid, -1, user, -1) == 0 && listen(fd.get(), 16) == 0;
  }).join();
  return listens ? std::move(fd) : Fd();
}

/// Whether any connection that waits at `listener` has brought data.
inline bool HasHeardAnything(const Fd& listener) {
  for (;;) {
    const Fd connection(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!connection.valid()) return false;
    if (char byte = 0; recv(connection.get(), &byte, 1, MSG_DONTWAIT) > 0) return true;
  }
}

}  // namespace expertd::test
