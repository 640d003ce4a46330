/* Steps of the low-latency protocol under the policy `mask`: kernels/low_latency/.
 *
 * A rank of two blocks reads from two sources. In each step a source sends it an opening, a packet
 * for the closing block, and units: STEADY one for the first block, and FRAIL one for each. They
 * arrive in any order. The blocks' own stores land late too, unless a fence waits for them. A host
 * may mask FRAIL at any moment, which then stops for ever or wakes and goes on. In the first step
 * either source may have a fault, or FRAIL may send its rows through the slot.
 *
 * Checked: no block takes a unit or a packet of another step; no unit is lost or left behind; both
 * blocks see the same openings; a source counts wholly or not at all, and is missing only if it is
 * masked; a step fails only for a fault; every wait ends.
 *
 * Each of these macros takes out one safeguard, and must make the check fail:
 *   NO_CREDIT    a source goes on without the rank's header
 *   NO_TAG       a block takes any packet that it finds
 *   NO_EMPTYING  a block leaves a unit that it has taken in the inbox
 *   NO_FENCE     a persistent kernel starts the next step with stores still on their way
 *   BLIND_MASK   a block masks an opening even if that has been raised
 *   NO_REPLAY    a step that has dropped a source is not received again
 *   NO_SETTLING  the closing block recovers before the blocks' stores have landed
 *   NO_SILENCE   a failed step empties the inboxes while units may still come
 *   NO_CLEARING  it does not empty them at all
 *   BLIND_FLAG   a source that has given up on some rows still raises their flag
 */
#define STEPS 3 /* From 1. The third writes to the inboxes of the first. */
#define STEADY 0
#define FRAIL 1
#define NOBODY 2
#define CLOSING 1
#define MASKED 255

/* An opening is WORD() of its step plus one of these forms. */
#define FAULT 0
#define MARKED 1
#define IN_SLOT 2
#define WORD(n) (4 * (n))
#define AFTER_ROWS(n) (2 * (n) - 1)
#define AFTER(n) (2 * (n))

/* A source's words in the step n, and its unit for a block. */
#define OF(n, source) ((n) % 2 * 2 + (source))
#define AT(n, source, block) (2 * OF(n, source) + (block))
#define HAS_UNIT(source, block) ((source) == FRAIL || (block) != CLOSING)

/* The rank's window. A packet or a unit is the number of its step, and an empty place is 0. */
byte opening[4];
byte flag[4];
byte packet[4];
byte inbox[8];
byte slot[8];
/* What Release() has yet to land: it empties the inbox's place, and stores this in the slot. */
byte releasing[8];
#define LANDED (releasing[0] + releasing[1] + releasing[2] + releasing[3] + \
                releasing[4] + releasing[5] + releasing[6] + releasing[7] == 0)

/* The last step for which each source has the rank's header, and its flag of a failed step. A delay
 * of these is the same as a slow source, so they arrive at once. */
byte header[2];
byte failed_step[2];

/* The rank's lane, and what its blocks have made of the current step. */
byte step = 1;
bool has_masked, finished, disagreed, dropped;
byte result[4];
bool opened[2];

bool gone;
byte faulty = NOBODY;
bool uses_slot;
#define FAILS(n) ((n) == 1 && faulty != NOBODY)
#define FORM(n, source) \
  ((n) != 1 -> MARKED : ((source) == faulty -> FAULT : \
                         ((source) == FRAIL && uses_slot -> IN_SLOT : MARKED)))

inline Raise(word, value) { word = (word < value -> value : word) }

/* The bits of the stores that a source has yet to land. Those of the units are 1 and 2. */
#define UNITS 3
#define PACKET 4
#define OPENING 8
#define ROWS_FLAG 16
#define STORES ((me == FRAIL -> UNITS : 1) | PACKET | OPENING)

inline LandUnit(block) {
  d_step {
    unsent & 1 << block;
    unsent = unsent ^ 1 << block;
    if
    :: FORM(n, me) == IN_SLOT -> slot[AT(n, me, block)] = n
    :: else -> inbox[AT(n, me, block)] = n
    fi
  }
}

/* A kernel's end, or its fence, lands all of a source's stores before those of its next step. */
proctype Source(byte me) {
  byte n = 1;
  byte unsent = STORES | (FORM(1, me) == IN_SLOT -> ROWS_FLAG : 0);
  do
  :: LandUnit(0)
  :: LandUnit(1)
  :: d_step { unsent & PACKET; unsent = unsent ^ PACKET; packet[OF(n, me)] = n }
  :: d_step {
       unsent & OPENING;
       unsent = unsent ^ OPENING;
       Raise(opening[OF(n, me)], WORD(n) + FORM(n, me))
     }
  :: d_step {
       (unsent & (ROWS_FLAG | UNITS)) == ROWS_FLAG;
       unsent = unsent ^ ROWS_FLAG;
       Raise(flag[OF(n, me)], AFTER_ROWS(n))
     }
#ifdef BLIND_FLAG
  :: d_step { gone && (unsent & ROWS_FLAG) && (unsent & UNITS); unsent = unsent & ~UNITS }
#endif
  :: atomic { me == FRAIL && gone -> n = 0; unsent = 0; break }
  :: atomic {
#ifdef NO_CREDIT
       unsent == 0;
#else
       unsent == 0 && header[me] >= n;
#endif
       if
       :: FAILS(n) ->
          Raise(flag[OF(n, me)], AFTER(n));
          if
          :: failed_step[me] >= n || header[me] > n
          :: me == FRAIL && gone -> n = 0; break
          fi
       /* It has masked the faulty source before it saw the fault. */
       :: FAILS(n) && me == STEADY && faulty == FRAIL && gone
       :: !FAILS(n)
       fi;
       if
       :: n == STEPS -> n = 0; break
       :: else -> n++; unsent = STORES
       fi
     }
  od
}

inline Land(at) {
  d_step { releasing[at] != 0; inbox[at] = 0; slot[at] = releasing[at]; releasing[at] = 0 }
}

proctype Memory() {
end:
  do
  :: Land(0)
  :: Land(2)
  :: Land(3)
  :: Land(4)
  :: Land(6)
  :: Land(7)
  od
}

#define OWN_OPENING opening[OF(step, source)]
#define OWN_FLAG flag[OF(step, source)]
#define OWN_PACKET packet[OF(step, source)]
#define OWN_UNIT AT(step, source, me)
/* The current step's places in turn: those of STEADY, and then those of FRAIL. */
#define PLACE(i) (AT(step, 0, 0) + (i))
#define LEAVING (OWN_FLAG >= AFTER(step) || OWN_OPENING == WORD(step))

/* With NoteAbsence(). */
inline AwaitSource(came) {
  if
  :: came -> here = true
  :: !(came) && (LEAVING || source == FRAIL && gone) ->
     OWN_FLAG = (LEAVING -> OWN_FLAG : MASKED);
     disagreed = disagreed || OWN_FLAG != MASKED;
     dropped = dropped || OWN_FLAG == MASKED && !has_masked
  fi
}

inline NoteSource() {
  form = (OWN_OPENING / 4 == step -> OWN_OPENING % 4 : FAULT);
  disagreed = disagreed || form == FAULT && OWN_OPENING != MASKED;
  opened[me] = source == FRAIL && OWN_OPENING != MASKED;
  here = false
}

/* The opening may come between the end of the wait and MaskUnlessRaised(), whose loop of
 * compare-and-swap takes effect at one moment. */
inline AwaitOpening() {
  atomic {
    AwaitSource(OWN_OPENING >= WORD(step));
    if
    :: here || OWN_FLAG != MASKED -> NoteSource(); goto noted
    :: else
    fi
  };
  atomic {
#ifdef BLIND_MASK
    OWN_OPENING = MASKED;
#else
    OWN_OPENING = (OWN_OPENING < WORD(step) -> MASKED : OWN_OPENING);
#endif
    NoteSource()
  };
noted:
  skip
}

inline CheckHeader() {
#ifdef NO_TAG
  AwaitSource(OWN_PACKET != 0);
#else
  AwaitSource(OWN_PACKET == step);
#endif
  assert(!here || OWN_PACKET == step);
  here = false
}

/* With Release(). */
inline TakeUnit() {
  AwaitSource(inbox[OWN_UNIT] != 0);
  if
  :: here ->
     assert(inbox[OWN_UNIT] == step);
     result[2 * source + me] = step;
#ifdef NO_EMPTYING
     slot[OWN_UNIT] = step
#else
     releasing[OWN_UNIT] = step
#endif
  :: else
  fi
}

inline ReceiveRows() {
  if
  :: form == FAULT || !HAS_UNIT(source, me)
  :: form == MARKED && HAS_UNIT(source, me) -> TakeUnit()
  :: form == IN_SLOT ->
     AwaitSource(OWN_FLAG >= AFTER_ROWS(step));
     result[2 * source + me] = slot[OWN_UNIT]
  fi;
  here = false;
  form = 0
}

inline MaskSource() {
  opening[OF(0, FRAIL)] = MASKED;
  opening[OF(1, FRAIL)] = MASKED;
  flag[OF(0, FRAIL)] = MASKED;
  flag[OF(1, FRAIL)] = MASKED;
  has_masked = true
}

#define SILENT(source) \
  (flag[OF(step, source)] >= AFTER(step) || opening[OF(step + 1, source)] >= WORD(step + 1))

inline FailStep() {
  d_step { assert(FAILS(step)); failed_step[STEADY] = step; failed_step[FRAIL] = step };
#ifndef NO_SILENCE
  SILENT(STEADY);
  if
  :: SILENT(FRAIL)
  :: d_step { !SILENT(FRAIL) && gone; MaskSource() }
  fi;
#endif
#ifndef NO_CLEARING
  d_step { for (i : 0 .. 3) { inbox[PLACE(i)] = 0 }; i = 0 }
#endif
}

inline Recover() {
#ifndef NO_SETTLING
  LANDED;
#endif
  if
  :: d_step { dropped; MaskSource() }
  :: else
  fi;
  if
  :: disagreed -> FailStep()
#ifndef NO_REPLAY
  :: else ->
     d_step {
       for (i : 0 .. 3) { result[i] = (i / 2 == FRAIL -> 0 : slot[PLACE(i)]) };
       i = 0
     }
#else
  :: else
#endif
  fi
}

#define MISSING(source) (opening[OF(step, source)] == MASKED)

inline Conclude() {
  d_step {
#ifndef NO_FENCE
    LANDED;
#endif
    assert(opened[0] == opened[1]);
    assert(!MISSING(STEADY) && (!MISSING(FRAIL) || gone));
    for (i : 0 .. 3) {
      assert(disagreed || result[i] == (MISSING(i / 2) || !HAS_UNIT(i / 2, i % 2) -> 0 : step));
      assert(MISSING(i / 2) || inbox[PLACE(i)] != step || releasing[PLACE(i)] != 0);
      /* So that states do not differ by values that nothing may read again. */
      result[i] = 0;
      slot[PLACE(i)] = 0;
      inbox[PLACE(i)] = (MISSING(i / 2) -> 0 : inbox[PLACE(i)])
    };
    faulty = (step == 1 -> faulty : NOBODY);
    uses_slot = uses_slot && step == 1;
    i = 0;
    opened[0] = false;
    opened[1] = false;
    finished = false;
    disagreed = false;
    dropped = false;
    step++;
    /* PostHeaders() of the next step. */
    header[STEADY] = step;
    header[FRAIL] = (has_masked -> header[FRAIL] : step)
  }
}

proctype Block(byte me) {
  byte source, form, i;
  bool here;
  do
  :: atomic {
       step <= STEPS && (me == CLOSING || !finished);
       if
       :: me == CLOSING && !(source == FRAIL && has_masked) -> CheckHeader()
       :: else
       fi
     };
     AwaitOpening();
     atomic {
       ReceiveRows();
       finished = finished || me != CLOSING && source == FRAIL;
       source = 1 - source
     };
     if
     :: me == CLOSING && source == STEADY ->
        if
        :: finished && (disagreed || dropped) -> Recover(); Conclude()
        :: atomic { finished && !disagreed && !dropped -> Conclude() }
        fi
     :: else
     fi
  :: step > STEPS -> break
  od
}

/* It chooses the first step's case, and is then the host. */
init {
  atomic {
    if
    :: uses_slot = true
    :: faulty = STEADY
    :: faulty = FRAIL
    :: true
    fi;
    header[STEADY] = 1;
    header[FRAIL] = 1;
    run Memory();
    run Source(STEADY);
    run Source(FRAIL);
    run Block(0);
    run Block(CLOSING)
  };
  if
  :: gone = true
  :: true
  fi
}
