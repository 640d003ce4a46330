/* Zero-copy rows: CreditZeroCopy() and AwaitCredits() of kernels/protocol/publication.h.
 *
 * The owner's caller overwrites the rows as soon as its command ends. The owner may give up waiting
 * for a credit at any moment, as at a timeout, and a reader may be as late as it likes.
 *
 * Checked: a reader that succeeds has read the rows of its own operation.
 *
 * Each of these macros takes out one safeguard, and must make the check fail:
 *   NO_CREDIT      the owner's command ends without its readers' credits
 *   NO_REVOCATION  a reader does not look for a revocation after its last pull
 */
#define READERS 2
#define OPERATIONS 2

byte rows;
byte flag[READERS];
byte credit[READERS];
bool revoked[READERS];

active [READERS] proctype Reader() {
  byte operation;
  byte pulled;
  for (operation : 1 .. OPERATIONS) {
    if
    :: flag[_pid] >= operation
    :: revoked[_pid] -> break
    fi;
    pulled = rows;
    credit[_pid]++;
    if
#ifndef NO_REVOCATION
    :: revoked[_pid] -> break
#endif
    :: else -> assert(pulled == operation)
    fi
  }
}

active proctype Owner() {
  byte operation;
  byte reader;
  bool gave_up;
  for (operation : 1 .. OPERATIONS) {
    rows = operation;
    for (reader : 0 .. READERS - 1) { flag[reader] = operation };
#ifndef NO_CREDIT
    if
    :: credit[0] >= operation && credit[1] >= operation
    :: gave_up = true;
       for (reader : 0 .. READERS - 1) { revoked[reader] = true }
    fi;
#endif
    rows = 0;
    if
    :: gave_up -> break
    :: else
    fi
  }
}
