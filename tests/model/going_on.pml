/* Whether the blocks of a persistent kernel go on from a send half to the receive half:
 * kernels/low_latency/going_on.h.
 *
 * The peers' openings come at any moment, or never. Each block may lose patience until it has seen
 * them.
 *
 * Checked: all blocks go on or none does, none goes on without the openings, and all end.
 *
 * Each of these macros takes out one safeguard, and must make the check fail:
 *   NO_CONSENSUS      a block that loses patience stops at once
 *   BLIND_WITHDRAWAL  it takes itself out of the count although that may have become full
 */
#define BLOCKS 3

bool opened;
byte impatient, went_on, stopped;

active [BLOCKS] proctype Block() {
  bool open, goes_on;
  byte count;
  if
  :: opened -> goes_on = true
  :: !opened ->
#ifndef NO_CONSENSUS
     impatient++;
     do
     :: opened || impatient == BLOCKS;
        open = opened;
        count = impatient;
        if
        :: count == BLOCKS -> break
        :: count != BLOCKS && open ->
#ifdef BLIND_WITHDRAWAL
           atomic { impatient--; goes_on = true };
#else
           atomic {
             goes_on = impatient == count;
             impatient = impatient - goes_on
           };
#endif
           if
           :: goes_on -> break
           :: else
           fi
        :: else
        fi
     od
#else
     skip
#endif
  fi;
  atomic {
    went_on = went_on + goes_on;
    stopped = stopped + !goes_on;
    assert((went_on == 0 || stopped == 0) && (opened || !goes_on))
  }
}

active proctype Peers() {
  if
  :: opened = true
  :: true
  fi
}
