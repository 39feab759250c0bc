/* A ring between two processes that may both sleep: the reader when it is empty, the writer when it
 * is full. A store to `written` may linger in the writer's store buffer until its next exchange.
 * A lost wake-up is a state in which neither can move. Each -D switch removes one rule. */

#define MESSAGES 4
#define CAPACITY 2

byte written;  /* as the reader sees it */
byte buffered; /* as the writer sees it */
byte consumed;
bool wants_room;
bool sleeping[2];
bool signalled[2]; /* a datagram is in its socket */

#define READER 0
#define WRITER 1

inline wake(who) {
    atomic { was_set = sleeping[who]; sleeping[who] = false };
    signalled[who] = signalled[who] || was_set
}

active proctype store_buffer() {
end:
    do
    :: atomic { written != buffered -> written = buffered }
    od
}

active proctype writer() {
    bool was_set;

    do
    :: buffered == MESSAGES -> break
    :: buffered < MESSAGES && buffered - consumed < CAPACITY ->
       buffered++;
#ifndef NO_FENCE
       written = buffered;
#endif
       wake(READER)
    :: buffered < MESSAGES && buffered - consumed == CAPACITY ->
       signalled[WRITER] = false;
       sleeping[WRITER]  = true;
       wants_room        = true;
       if
#ifndef NO_SECOND_LOOK_FOR_ROOM
       :: buffered - consumed < CAPACITY
#endif
       :: else -> signalled[WRITER]
       fi
    od
}

active proctype reader() {
    bool was_set;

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
       signalled[READER] = false;
       sleeping[READER]  = true;
       if
#ifndef NO_SECOND_LOOK_FOR_RECORDS
       :: consumed < written
#endif
       :: else -> signalled[READER]
       fi
    od
}
