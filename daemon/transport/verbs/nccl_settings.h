// What a cluster's operator has told NCCL about its fabric, which holds for any user of verbs.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

namespace expertd::verbs {

/// Values by the names of NCCL's variables.
using NcclSettings = std::map<std::string, std::string>;

/// The NCCL_IB_ variables as NCCL finds them: in the environment, else in $NCCL_CONF_FILE or
/// ~/.nccl.conf, else in /etc/nccl.conf.
NcclSettings ReadNcclSettings();

/// Whether a value of NCCL_IB_HCA admits a port. It is a list of NAME or NAME:PORT. A name is a
/// prefix unless the list starts with `=`, and `^` before all that turns the answer around.
bool HcaListAdmits(std::string_view list, std::string_view nic, int port);

}  // namespace expertd::verbs
