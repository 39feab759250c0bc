/* A rendezvous buffer lent over two lanes, and the end of its endpoint at any moment.
 *
 * The peer may read through either lane, and checks afterwards that the lane is still open. It may
 * write through either, behind a gate that the owner's close waits for. Each -D switch below
 * removes one rule, and the search must then find a violation. */

#define LANES 2

mtype = { QUEUED, RTS_SENT, PARKED, COMPLETE };

mtype request = QUEUED;
bool offered;         /* the peer has the buffer's address */
bool reused;          /* the caller has its buffer back, and has changed it */
bool revoked[LANES];
bool writing[LANES];
bool destroyed[LANES];
bool torn_down;
byte completions;

inline complete() {
    atomic { request = COMPLETE; reused = true; completions++; assert(completions == 1) }
}

active proctype owner() {
    if
    :: atomic { request = RTS_SENT; offered = true }
    :: skip /* the lane refuses the RTS */
    fi;
    if
    :: request == QUEUED -> complete()
#ifdef NO_PARKING
    :: request == RTS_SENT -> complete()
#else
    :: request == RTS_SENT -> request = PARKED
#endif
    fi;
    torn_down = true;
#ifdef FIRST_LANE_ONLY
    destroyed[0] || destroyed[1];
#else
    destroyed[0] && destroyed[1];
#endif
    if
    :: request == PARKED -> complete()
    :: else
    fi;
    assert(completions == 1)
}

active [LANES] proctype lane() {
    byte i = _pid - 1;

    torn_down;
    revoked[i] = true;
#ifndef NO_WAIT_FOR_WRITER
    !writing[i];
#endif
    destroyed[i] = true
}

active [LANES] proctype peer() {
    byte i = _pid - 1 - LANES;
    bool saw_other_bytes;

end:
    offered;
    if
    :: saw_other_bytes = reused; /* the read */
#ifndef NO_CHECK_AFTER_READ
       if
       :: revoked[i] -> goto done
       :: else
       fi;
#endif
       assert(!saw_other_bytes) /* it reports success */
    :: writing[i] = true;
       if
#ifndef NO_CHECK_BEFORE_WRITE
       :: revoked[i]
#endif
       :: else -> assert(!reused) /* the write */
       fi;
       writing[i] = false
    fi;
done:
    skip
}
