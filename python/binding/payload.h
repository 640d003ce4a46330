#pragma once

#include "python/binding/call.h"

namespace expertd::binding {

/// The rows and scales that a dispatch takes, and the types in which it delivers them.
class Payload {
 public:
  /// Checks the arguments of these names, and sets the fields of `args` that follow from them. Its
  /// `tokens` is set already.
  Payload(const Call& call, Arg x, Arg scales, Arg cast, Arg scale_layout,
          expertd_dispatch_args& args);

  /// Whether each column of scales must start at a multiple of 16 bytes, as tensor maps need.
  bool aligns_columns() const { return aligns_columns_; }

  void AddRows(Allocation& allocation, Output& rows, const expertd_sizes& sizes,
               expertd_layout layout) const;
  /// The caller's own tensor for the rows.
  Output GivenRows(const Tensor& out, const expertd_sizes& sizes) const;
  /// Adds nothing if the rows have no scales.
  void AddScales(Allocation& allocation, Output& scales, const expertd_sizes& sizes) const;

 private:
  void ReadOpaque(const Tensor& x, const Tensor& scales, expertd_dispatch_args& args);

  const Device& device_;
  expertd_scale_layout scale_layout_;
  bool aligns_columns_;
  Object row_dtype_;
  int row_item_bytes_ = 1;
  Object scale_dtype_;
  int scale_item_bytes_ = 4;
};

}  // namespace expertd::binding
