// The fields of an endpoint address, packed as the machine stores them.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

namespace expertd {

class AddressWriter {
 public:
  template <class T>
  AddressWriter& Put(const T& value) {
    static_assert(std::has_unique_object_representations_v<T>, "padding would leave the process");
    endpoint_address_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }
  AddressWriter& PutText(std::string_view text) {
    Put(static_cast<uint32_t>(text.size()));
    endpoint_address_ += text;
    return *this;
  }
  const std::string& endpoint_address() const { return endpoint_address_; }

 private:
  std::string endpoint_address_;
};

/// Reads what AddressWriter packed. Past the end it yields zeros or "", and ok() turns false.
class AddressReader {
 public:
  explicit AddressReader(std::string_view endpoint_address) : rest_(endpoint_address) {}

  template <class T>
  T Take() {
    T value{};
    const std::string_view bytes = TakeBytes(sizeof value);
    if (!bytes.empty()) std::memcpy(&value, bytes.data(), sizeof value);
    return value;
  }
  std::string_view TakeText() { return TakeBytes(Take<uint32_t>()); }
  bool ok() const { return ok_; }

 private:
  std::string_view TakeBytes(size_t count) {
    ok_ = ok_ && count <= rest_.size();
    if (!ok_) return {};
    const std::string_view bytes = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return bytes;
  }

  std::string_view rest_;
  bool ok_ = true;
};

}  // namespace expertd
