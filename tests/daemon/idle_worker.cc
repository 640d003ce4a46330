// A worker for tests to kill: it joins, says so, and does nothing more. On SIGUSR1 it ends, and
// leaves its connection open in a child, for as long as the process group lives.
#include <grp.h>
#include <unistd.h>

#include <google/protobuf/text_format.h>

#include <csignal>
#include <iostream>

#include "tests/daemon/stub.h"

namespace {

/// For a test that crashes before it can kill this process.
constexpr int kLifeSeconds = 120;

void LeaveAChild(int /*signal*/) {
  if (_Fork() == 0) sleep(kLifeSeconds);
  _exit(0);
}

}  // namespace

int main(int argc, char** argv) {
  expertd::v1::JoinRequest request;
  if (argc < 3 || !google::protobuf::TextFormat::ParseFromString(argv[2], &request)) {
    std::cerr << "usage: idle_worker SOCKET JOIN_REQUEST [UID]\n";
    return 2;
  }
  if (argc > 3 &&
      (setgroups(0, nullptr) != 0 || setgid(std::stoi(argv[3])) != 0 || setuid(getgid()) != 0))
    return 1;
  std::signal(SIGUSR1, LeaveAChild);
  expertd::test::Stub stub(argv[1]);
  std::cerr << "join: " << stub.Call(request).status() << '\n';
  sleep(kLifeSeconds);
  return 0;
}
