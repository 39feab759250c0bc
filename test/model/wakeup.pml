/* A ring between two processes that may both sleep: the reader when it is empty, the writer when it
 * is full. A store to `written` may linger in the writer's store buffer until its next exchange.
 * Another sender may be killed at any point of a wake-up of its own.
 * A lost wake-up is a state in which neither can move. Each -D switch removes one rule. */

#define MESSAGES 3
#define CAPACITY 2

byte written;  /* as the reader sees it */
byte buffered; /* as the writer sees it */
byte consumed;
bool wants_room;
byte sleeping[2];  /* the number of the sleep, or 0 */
byte sleeps[2];
bool signalled[2]; /* a datagram is in its socket */

#define READER 0
#define WRITER 1

inline wake(who) {
    seen = sleeping[who];
    if
    :: seen != 0 ->
#ifdef CLEAR_BEFORE_SIGNAL
       sleeping[who] = 0;
#endif
       if
       :: mortal -> goto done
       :: true
       fi;
       signalled[who] = true;
#ifdef NO_SLEEP_NUMBERS
       sleeping[who] = 0
#else
       atomic { sleeping[who] = (sleeping[who] == seen -> 0 : sleeping[who]) }
#endif
    :: else
    fi
}

inline expect(who) {
    signalled[who] = false;
    atomic { sleeps[who]++; sleeping[who] = sleeps[who] }
}

active proctype other_sender() {
    byte seen;
    bool mortal = true;

    wake(READER);
done:
    skip
}

active proctype store_buffer() {
end:
    do
    :: atomic { written != buffered -> written = buffered }
    od
}

active proctype writer() {
    byte seen;
    bool mortal = false;

    do
    :: buffered == MESSAGES -> break
    :: buffered < MESSAGES && buffered - consumed < CAPACITY ->
       buffered++;
#ifndef NO_FENCE
       written = buffered;
#endif
       wake(READER)
    :: buffered < MESSAGES && buffered - consumed == CAPACITY ->
       expect(WRITER);
       wants_room = true;
       if
#ifndef NO_SECOND_LOOK_FOR_ROOM
       :: buffered - consumed < CAPACITY
#endif
       :: else -> signalled[WRITER]
       fi
    od;
done:
    skip
}

active proctype reader() {
    byte seen;
    bool was_set, mortal = false;

    do
    :: consumed == MESSAGES -> break
    :: consumed < written ->
       consumed++;
       atomic { was_set = wants_room; wants_room = false };
       if
       :: was_set -> wake(WRITER)
       :: else
       fi
    :: consumed < MESSAGES && consumed == written ->
       expect(READER);
       if
#ifndef NO_SECOND_LOOK_FOR_RECORDS
       :: consumed < written
#endif
       :: else -> signalled[READER]
       fi
    od;
done:
    skip
}
