// Debian and Ubuntu give a host's own name the address 127.0.1.1, at which no other node finds it.
#pragma once

#include <span>
#include <string>

namespace expertd {

/// Whether `host` is meant for other nodes, but has only loopback addresses here.
bool NamesOnlyLoopback(const std::string& host);

/// What to bind so that nodes which know this one as `host` reach it. That is `host`, unless it is
/// a name that leads to a loopback address or nowhere here. Then it is the first of these: another
/// address of that name, the address from which this machine reaches one of the `others` (each is
/// HOST:PORT), that of the default route, and that of the first interface with a link.
std::string OwnAddress(const std::string& host, std::span<const std::string> others);

}  // namespace expertd
