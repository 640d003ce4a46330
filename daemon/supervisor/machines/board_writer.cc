#include "daemon/supervisor/machines/board_writer.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace expertd {

using Write = action::Board;

bool BoardWriter::IsCurrent(const GroupState& state, int rank) const {
  const auto board = boards_.find(rank);
  return board != boards_.end() && board->second.epoch == state.epoch().number();
}

void BoardWriter::Expel(Turn& turn) {
  for (auto& [rank, board] : boards_) {
    const bool out = board.epoch != 0 && turn.state.stage(rank) == v1::STAGE_OUT;
    if (!out || std::exchange(board.expelled, true)) continue;
    turn.actions.emplace_back(Write{
        rank, Write::Expel{absl::StrCat("rank ", rank, " ", turn.state.rank(rank).reason())}});
  }
}

void BoardWriter::Update(Turn& turn) {
  const GroupState& state = turn.state;
  if (std::exchange(epoch_, state.epoch().number()) != state.epoch().number()) {
    gone_.clear();
    listed_.reset();
  }
  uint64_t waiting = 0;
  for (int rank = 0; rank < state.ranks(); ++rank) {
    if (!state.gone(rank)) continue;
    waiting += state.asks(rank);
    if (!listed_[rank]) gone_.push_back(rank);
    listed_[rank] = true;
  }
  for (auto& [rank, board] : boards_) Update(turn, rank, board, waiting);
}

void BoardWriter::Update(Turn& turn, int rank, Written& board, uint64_t waiting) const {
  GroupState& state = turn.state;
  const auto write = [&](auto what) { turn.actions.emplace_back(Write{rank, std::move(what)}); };
  if (std::exchange(board.waiting, waiting) != waiting) write(Write::Waiting{waiting});
  const v1::Orders& orders = state.orders();
  if (std::exchange(board.orders_stamp, orders.stamp()) != orders.stamp() &&
      orders.timeout_ms() > 0) {
    write(Write::Timeout{absl::Milliseconds(orders.timeout_ms())});
  }
  if (state.stage(rank) > v1::STAGE_RUNNING) return;
  if (board.epoch != epoch_) {
    write(Write::Clear{});
    board = {.epoch = epoch_, .orders_stamp = board.orders_stamp, .waiting = waiting};
    state.readings(rank).set_engine_lost(false);
  }
  if (state.verdict() != nullptr && !std::exchange(board.verdict, true))
    write(Write::Verdict{*state.verdict()});
  while (board.gone < gone_.size()) write(Write::Gone{gone_[board.gone++]});
}

}  // namespace expertd
