// A worker for tests to kill: it joins, says so, and does nothing more.
#include <unistd.h>

#include <google/protobuf/text_format.h>

#include <iostream>

#include "tests/daemon/stub.h"

int main(int argc, char** argv) {
  expertd::v1::JoinRequest request;
  if (argc != 3 || !google::protobuf::TextFormat::ParseFromString(argv[2], &request)) {
    std::cerr << "usage: idle_worker SOCKET JOIN_REQUEST\n";
    return 2;
  }
  expertd::test::Stub stub(argv[1]);
  std::cerr << "join: " << stub.Call(request).status() << '\n';
  // The limit is for a test that crashes before it can kill this process.
  sleep(120);
  return 0;
}
