/* Steps under the policy `mask`: kernels/relay/. With nobody masked and no network, the same flags
 * and slots are those of the high-throughput protocol, kernels/protocol/publication.h.
 *
 * Ranks 0 and 1 share a node, and write rows into each other's slots. Rank 2 sends rows to each of
 * them over a network. It takes no rows itself, so the control messages that it waits for are pure credits.
 * A host may mask any one rank at any moment, and that rank may stop for ever, or go on as if
 * nothing had happened.
 *
 * Checked: a step that succeeds has read its own step's rows from every source that it counts; it
 * goes without a source only if that is masked; no other rank waits for ever.
 *
 * Each of these macros takes out one safeguard, and must make the check fail:
 *   NO_CREDIT          a rank waits only for the ranks whose rows it takes
 *   NO_MEMBER_CHECK    a masked rank does not look at its board after its last read
 *   GONE_BEFORE_ABORT  the host tells the others before it tells the masked rank
 */
#define STEPS 3 /* From 1. The third writes over the slots of the first. */
#define FAR 2
#define NOBODY 3
#define MATE (1 - me)
/* Each of the ranks 0 and 1 has two slots for each purpose, which steps take in turn. */
#define SLOT(rank) (step % 2 * 2 + (rank))

/* The step whose rows or control message a slot holds. */
byte mate_rows[4];
byte far_rows[4];
byte far_control_message[4];
/* The last step signalled: by each of the two to the other and to rank 2, and by rank 2 to each. */
byte mate_flag[2];
byte credit[2];
byte control_message_flag[2];
byte node_batch_flag[2];

byte victim = NOBODY;
bool aborted;
bool gone;

/* What rank 2 has posted to each of the others: a put, and the signal behind it. */
mtype = {CONTROL_MESSAGE, NODE_BATCH};
chan wire[2] = [2 * STEPS] of {mtype, byte};

active [2] proctype Network() {
  mtype kind;
  byte step;
end:
  do
  :: d_step {
       wire[_pid] ? kind, step;
       if
       :: kind == CONTROL_MESSAGE -> far_control_message[SLOT(_pid)] = step; control_message_flag[_pid] = step
       :: else -> far_rows[SLOT(_pid)] = step; node_batch_flag[_pid] = step
       fi;
       kind = 0; step = 0
     }
  od
}

/* AwaitSource(). Flags only count up, so waits that follow one another can be one atomic sequence,
 * which gives way wherever it blocks. */
inline Await(done, source) {
  if
  :: missing[source] || done
  :: !missing[source] && !(done) && me == victim && aborted -> goto stopped
  :: !missing[source] && !(done) && source == victim && gone ->
     missing[source] = true;
     masked = true
  fi
}

inline Post(reader, kind) {
  if
  :: missing[reader]
  :: else -> wire[reader] ! kind, step
  fi
}

inline MayStop() {
  if
  :: me == victim && aborted -> goto stopped
  :: true
  fi
}

/* CheckStillMember(), the result, and LoadMask() of the next step. */
inline EndStep() {
#ifndef NO_MEMBER_CHECK
  if
  :: me == victim && aborted -> goto stopped
  :: else
  fi;
#endif
  assert(!wrong);
  step++;
  missing[0] = masked && victim == 0;
  missing[1] = masked && victim == 1;
  missing[2] = masked && victim == 2
}

active [2] proctype Near() {
  byte me = _pid - 2;
  byte step = 1;
  bool masked, wrong;
  bool missing[3];
  do
  :: atomic {
       step <= STEPS;
       mate_rows[SLOT(MATE)] = step;
       mate_flag[me] = (missing[MATE] -> mate_flag[me] : step);
       MayStop()
     };
     atomic { credit[me] = (missing[FAR] -> credit[me] : step); MayStop() };
     atomic {
       Await(mate_flag[MATE] >= step, MATE);
       Await(control_message_flag[me] >= step, FAR);
       Await(node_batch_flag[me] >= step, FAR);
       assert(!missing[MATE] || victim == MATE);
       assert(!missing[FAR] || victim == FAR)
     };
     /* A slot only ever goes on to later steps, so the last moment of the reads is the worst. */
     atomic {
       wrong = !missing[MATE] && mate_rows[SLOT(me)] != step ||
               !missing[FAR] && (far_control_message[SLOT(me)] != step || far_rows[SLOT(me)] != step);
       EndStep()
     }
  :: step > STEPS -> break
  od;
stopped:
  /* So that states do not differ by where a rank has stopped. */
  atomic { step = 0; wrong = false }
}

active proctype Far() {
  byte me = FAR;
  byte step = 1;
  bool masked, wrong;
  bool missing[3];
  do
  :: atomic {
       step <= STEPS;
       Post(0, CONTROL_MESSAGE);
       MayStop();
       Post(1, CONTROL_MESSAGE);
       MayStop();
       Post(0, NODE_BATCH);
       MayStop();
       Post(1, NODE_BATCH)
     };
     atomic {
#ifndef NO_CREDIT
       Await(credit[0] >= step, 0);
       Await(credit[1] >= step, 1);
#endif
       EndStep()
     }
  :: step > STEPS -> break
  od;
stopped:
  step = 0
}

active proctype Host() {
  if
  :: atomic {
       select(victim : 0 .. FAR);
#ifdef GONE_BEFORE_ABORT
       gone = true
#else
       aborted = true
#endif
     };
     d_step { gone = true; aborted = true }
  :: true
  fi
}
