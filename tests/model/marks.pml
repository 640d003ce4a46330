/* One high-throughput step of a rank under the policy `mask`, on one node: kernels/protocol/mask.h,
 * and AnnounceOnce() of kernels/protocol/publication.h.
 *
 * The rank's blocks wait for a source. Its blocks count themselves, and the last one raises its
 * flag, unless any has stopped. A host may mask either of the two ranks at any moment. A source
 * that has masked the rank writes later rows.
 *
 * Checked: all blocks count the source or none does; a step that succeeds has read its own rows.
 *
 * Each of these macros takes out one safeguard, and must make the check fail:
 *   EARLY_FLAG       the source's first block raises the flag, and not its last
 *   NO_MARK          a block that gives up goes without the source, and tells no other block
 *   BLIND_MARK       it marks the flag even if that has become complete
 *   FIRST_BLOCK      the first block to finish looks at the board, and not the last
 */
#define BLOCKS 2
#define RAISED 1
#define MARKED 128
#define OWN 1
#define LATER 2
#ifdef EARLY_FLAG
#define RAISER 1
#else
#define RAISER BLOCKS
#endif

byte published, flag;
byte rows[BLOCKS];
bool source_gone, aborted, reader_gone;
byte finished, counted;
bool wrong, failed;

active [BLOCKS] proctype Source() {
  bool raises;
  if
  :: rows[_pid] = OWN;
     atomic { published++; raises = published == RAISER };
     if
     :: raises -> flag = (flag < RAISED -> RAISED : flag)
     :: !raises || source_gone
     fi
  :: source_gone
  fi;
end:
  atomic { reader_gone && flag >= RAISED -> rows[_pid] = LATER }
}

active [BLOCKS] proctype Reader() {
  byte seen, place;
  bool lacks;
  if
  :: flag >= RAISED
  :: source_gone && flag < RAISED ->
#if defined(NO_MARK)
     lacks = true
#elif defined(BLIND_MARK)
     flag = MARKED
#else
     do
     :: seen = flag;
        if
        :: seen >= RAISED -> break
        :: else -> atomic { flag = (flag == seen -> MARKED : flag) }
        fi
     od
#endif
  fi;
  lacks = lacks || flag >= MARKED;
  wrong = wrong || !lacks && rows[_pid - BLOCKS] != OWN;
  atomic { counted = counted + !lacks; finished++; place = finished };
#ifdef FIRST_BLOCK
  failed = failed || place == 1 && aborted;
#else
  failed = failed || place == BLOCKS && aborted;
#endif
  if
  :: place == BLOCKS -> assert((counted == 0 || counted == BLOCKS) && (failed || !wrong))
  :: else
  fi
}

active proctype Host() {
  if
  :: source_gone = true
  :: aborted = true; reader_gone = true
  :: true
  fi
}
