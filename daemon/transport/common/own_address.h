// Debian and Ubuntu give a host's own name the address 127.0.1.1, at which no other node finds it.
#pragma once

#include <span>
#include <string>

namespace expertd {

/// Whether `host` is meant for other nodes, but has only loopback addresses here.
bool NamesOnlyLoopback(const std::string& host);

/// The address to bind so that nodes which know this one as `host` can reach it. That is `host`,
/// unless it resolves to loopback or to nothing here. Then it is the first of: another address of
/// that name, the source address towards one of `others` (each HOST:PORT), the default route's
/// source address, and the address of the first interface that is up.
std::string OwnAddress(const std::string& host, std::span<const std::string> others);

}  // namespace expertd
