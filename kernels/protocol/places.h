// Where a dispatch's rows and scales belong in its outputs, given the totals in block.counts.
#pragma once

#include "kernels/protocol/work.h"

namespace expertd {

template <class Context>
EXPERTD_HD int LocalExperts(const Context& c) {
  return c.geometry.experts.count(c.rank());
}

/// Whether each expert's rows follow those of the one before it.
template <class Context>
EXPERTD_HD bool PacksExperts(const Context& c) {
  return c.geometry.alignment != 0;
}

/// Sums of rows stop here, far beyond any capacity, so that they cannot wrap.
constexpr uint32_t kMaxPackedRows = uint32_t{1} << 30;

template <class Context>
EXPERTD_HD uint32_t Padded(const Context& c, uint32_t rows) {
  const auto alignment = static_cast<uint32_t>(c.geometry.alignment);
  return CeilDiv(Min(rows, kMaxPackedRows), alignment) * alignment;
}

/// Where an expert's rows end, and where its padding does. Experts are packed.
template <class Context>
EXPERTD_HD uint32_t RowsEnd(const Context& c, int expert) {
  return c.block.counts[(c.ranks() - 1) * LocalExperts(c) + expert];
}
template <class Context>
EXPERTD_HD uint32_t PaddingEnd(const Context& c, int expert) {
  return expert < 0 ? 0 : Padded(c, RowsEnd(c, expert));
}

/// The rows of an expert that come from the sources before `source`. Where experts are packed, the
/// rows and padding of the earlier experts are included.
template <class Context>
EXPERTD_HD uint32_t RowsBefore(const Context& c, int source, int expert) {
  if (source != 0) return c.block.counts[(source - 1) * LocalExperts(c) + expert];
  return PacksExperts(c) ? PaddingEnd(c, expert - 1) : 0;
}

template <class Context>
EXPERTD_HD uint32_t RowsOfExpert(const Context& c, int expert) {
  return RowsBefore(c, c.ranks(), expert) - RowsBefore(c, 0, expert);
}

/// What a dispatch has received, as its results report it.
template <class Context>
struct BlockTotals {
  const Context& c;

  EXPERTD_HD uint32_t rows(int expert) const { return RowsOfExpert(c, expert); }
  EXPERTD_HD uint32_t from(int source, int expert) const {
    return RowsBefore(c, source + 1, expert) - RowsBefore(c, source, expert);
  }
  /// The entries of the sources before this one.
  EXPERTD_HD uint32_t start(int source) const { return c.block.starts[source]; }
  // These two are valid only where experts are packed.
  EXPERTD_HD uint32_t rows_end(int expert) const { return RowsEnd(c, expert); }
  EXPERTD_HD uint32_t padding_end(int expert) const { return PaddingEnd(c, expert); }
};

template <class Context>
EXPERTD_HD BlockTotals<Context> TotalsOf(const Context& c) {
  return {c};
}

/// Where experts are packed, adds each expert's first row to its prefix sums in block.counts. The
/// whole block calls this with no row in flight, and passes a barrier afterwards.
template <class Context>
EXPERTD_HD void PackExperts(Context& c) {
  if (!PacksExperts(c)) return;
  const int experts = LocalExperts(c);
  uint32_t* sums = c.team.plan_scratch().bitmap;
  uint32_t* next = c.team.plan_scratch().before;
  c.team.Sync();
  ForEach(c.team, experts, [&](int expert) { sums[expert] = PaddingEnd(c, expert - 1); });
  c.team.Sync();
  EXPERTD_ROLLED
  for (int reach = 1; reach < experts; reach *= 2) {
    ForEach(c.team, experts, [&](int expert) {
      next[expert] =
          Min(sums[expert] + (expert < reach ? 0 : sums[expert - reach]), kMaxPackedRows);
    });
    c.team.Sync();
    uint32_t* const done = next;
    next = sums;
    sums = done;
  }
  ForEach(c.team, c.ranks() * experts, [&](int i) {
    c.block.counts[i] = Min(c.block.counts[i], kMaxPackedRows) + sums[i % experts];
  });
  c.team.FenceRows();
}

/// The words of `out_scales`, in any ScaleLayout.
template <class Context>
class OutScales {
 public:
  EXPERTD_HD explicit OutScales(const Context& c)
      : c_(c),
        layout_(c.command.scale_layout),
        words_(layout_ == ScaleLayout::kUe8m0 ? CeilDiv(c.geometry.scale_words, 4)
                                              : c.geometry.scale_words) {}

  /// How many words of scales a row has, and the stride between them.
  EXPERTD_HD int words() const { return words_; }
  EXPERTD_HD int64_t word_step() const {
    return layout_ == ScaleLayout::kByRow ? 1 : tiled() ? kTileRows : c_.geometry.capacity;
  }

  /// A row's first word. Only the expert layout looks at `expert`.
  EXPERTD_HD uint32_t* row(int expert, int64_t index) const {
    int64_t rows = c_.geometry.capacity;
    int64_t word = index * (layout_ == ScaleLayout::kByRow ? words_ : 1);
    if (tiled()) {
      const auto within = static_cast<uint32_t>(index) % kTileRows;
      rows = static_cast<int64_t>(AlignUp(rows, kTileRows));
      word = (index - within) * words_ + within % 32 * 4 + within / 32;
    }
    return c_.command.template buffer<uint32_t>(kOutScales) + word +
           (ByExpert(c_) ? expert * rows * words_ : 0);
  }

 private:
  EXPERTD_HD bool tiled() const { return layout_ == ScaleLayout::kTiled; }

  const Context& c_;
  const ScaleLayout layout_;
  const int words_;
};

}  // namespace expertd
