/* kernels/net/mlx5_queue.h and a NIC, with each access to a shared word as one step.
 *
 * Assertions show that no slot is overwritten before the NIC has reported its request, that the NIC
 * gets every request once and in order, and that a quiet does not end early. A poll that would find
 * nothing new blocks here. So progress is two facts: no run goes on for ever, under any scheduler
 * (there is no progress label, and Spin looks for cycles), and no run stops before all is done.
 *
 * The counter is so narrow that it wraps while a thread holds a stale value. FAULT plants a
 * mistake, to show that the checks would find it. */

/* THREADS, POSTS and DEPTH come from the command line. */
#define COUNTER (2 * DEPTH)

#define OVERRUN 1
#define NO_HALF_COMPLETION 2
#define RINGER_LEAVES_EARLY 3
#define RINGER_NEVER_LEAVES 4
#ifndef FAULT
#define FAULT 0
#endif

/* SendQueue. `callers` and `rung` are the halves of one word. */
byte reserved, completed, asked, callers, rung;
bit marks[DEPTH];

/* Shared with the NIC. A slot holds 1 + its ticket, and `tail` a count modulo COUNTER. */
byte slots[DEPTH], record, tail;
bit completes[DEPTH], doorbell;

/* What has really ended, and what the NIC has said of it. Threads read them only in assertions. */
byte ended, reported, finished;

#define LAP(ticket) ((ticket) / DEPTH % 2)
#define ENDS_HALF(ticket) (FAULT != NO_HALF_COMPLETION && ((ticket) + 1) % (DEPTH / 2) == 0)

inline AwaitEnded(count) {
  do
  :: atomic {
       completed >= count || tail != completed % COUNTER ->
       if :: completed >= count -> break :: else -> known = completed fi
     };
     seen = known + (tail + COUNTER - known % COUNTER) % COUNTER;
     atomic {
       if
       :: seen != known && completed == known ->
          completed = seen;
          assert(completed <= reported);
          if :: seen >= count -> known = 0; seen = 0; break :: else fi
       :: else
       fi;
       known = 0; seen = 0
     }
  od
}

inline Publish() {
  atomic { callers++; serving = (callers == 1 -> 1 : 0); known = (callers == 1 -> rung : 0) };
  do
  :: serving == 0 -> break
  :: else ->
     do
     :: atomic { marks[(known + seen) % DEPTH] != LAP(known + seen) -> seen++ }
     :: else -> break
     od;
     if
     :: seen > 0 -> record = (known + seen) % COUNTER; doorbell = 1
     :: else
     fi;
     atomic {
       rung = rung + seen;
       if
       :: FAULT == RINGER_LEAVES_EARLY -> callers = 0
       :: FAULT == RINGER_NEVER_LEAVES
       :: else -> callers = callers - serving
       fi;
       serving = callers; known = (callers > 0 -> rung : 0); seen = 0
     }
  od
}

inline Post(quiet) {
  atomic { ticket = reserved; reserved++ };
  AwaitEnded(ticket + 1 - DEPTH - (FAULT == OVERRUN));
  atomic {
    assert(ticket < reported + DEPTH);
    slots[ticket % DEPTH] = ticket + 1;
    completes[ticket % DEPTH] = quiet || ENDS_HALF(ticket)
  };
  marks[ticket % DEPTH] = 1 - LAP(ticket);
  Publish()
}

active [THREADS] proctype Thread() {
  byte posts, ticket, known, seen, serving;
  do
  :: posts < POSTS -> Post(0); atomic { posts++; ticket = 0 }
  :: else -> break
  od;
  /* The first thread ends with a quiet, while the others may still post. */
  if
  :: _pid == 0 && reserved > completed ->
     Post(1);
     asked = ticket + 1;
     AwaitEnded(asked);
     assert(ended > ticket)
  :: else
  fi;
  atomic { ticket = 0; finished++ }
}

active proctype Nic() {
  byte fetched;
  do
  :: atomic { doorbell -> doorbell = 0 };
     fetched = record;
     do
     :: atomic {
          ended % COUNTER != fetched ->
          assert(slots[ended % DEPTH] == ended + 1);
          ended++;
          if :: completes[(ended - 1) % DEPTH] -> reported = ended; tail = ended % COUNTER :: else fi
        }
     :: atomic { else -> fetched = 0; break }
     od
  :: timeout -> break
  od;
  assert(finished == THREADS && ended == reserved)
}
