#include "kernels/cpu/stage.h"

#include <cstring>

#include "kernels/staging/stage.h"

namespace expertd::cpu {
namespace {

/// The calling thread, as one block of a grid.
struct Copiers {
  int own_block;
  int grid;

  int block() const { return own_block; }
  int blocks() const { return grid; }
  static int thread() { return 0; }
  static int threads() { return 1; }
  static int warp() { return 0; }
  static int warps() { return 1; }
  static void Sync() {}

  static void CopyPiece(Strided to, Strided from, int bytes) {
    const bool dense = to.word_pitch == kWordBytes && from.word_pitch == kWordBytes;
    const int run = dense ? bytes : kWordBytes;
    for (int64_t i = 0; i * run < bytes; ++i) {
      if (from.base == nullptr) {
        std::memset(to.base + i * to.word_pitch, 0, run);
      } else {
        std::memcpy(to.base + i * to.word_pitch, from.base + i * from.word_pitch, run);
      }
    }
  }
};

}  // namespace

void Stage(const StagePlan& plan, int block, int blocks) {
  Copiers team{block, blocks};
  StageScratch scratch;
  Stager(team, plan, scratch).Run();
}

}  // namespace expertd::cpu
