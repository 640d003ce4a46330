// Settings that an engine needs before its first request. It inherits them in its environment.
#pragma once

#include <cstdlib>

#include "daemon/common/log.h"

namespace expertd {

struct EngineOptions {
  LogFormat log_format;
  bool record;

  /// The supervisor calls it before any thread that reads the environment has started.
  void PassOn() const {
    setenv(kJson, log_format == LogFormat::kJson ? "1" : "0", /*overwrite=*/1);
    setenv(kRecord, record ? "1" : "0", /*overwrite=*/1);
  }
  static EngineOptions Inherited() {
    return {IsSet(kJson) ? LogFormat::kJson : LogFormat::kText, IsSet(kRecord)};
  }

 private:
  static constexpr char kJson[] = "EXPERTD_ENGINE_LOGS_JSON";
  static constexpr char kRecord[] = "EXPERTD_ENGINE_RECORDS";

  static bool IsSet(const char* name) {
    const char* value = std::getenv(name);
    return value != nullptr && *value == '1';
  }
};

}  // namespace expertd
