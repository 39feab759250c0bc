/* One direction of a connection under failover, while either end, or both at once, may switch.
 *
 * End 0 sends MESSAGES counted messages to end 1. Each end has opened lanes of its own, named by
 * their epochs: even for end 0 and odd for end 1. A lane may be cut at any moment.
 * Each -D switch removes one rule, and the search must then find a violation. */

#define MESSAGES 2
#define CUTS     2
#define LANES    6

mtype = { RESUME, DATA, ACK };

chan to_receiver[LANES] = [MESSAGES + 1] of { mtype, byte };
chan to_sender[LANES]   = [MESSAGES + 1] of { mtype, byte };
bool is_cut[LANES];
byte cuts;

byte epoch[2];   /* of each end's main lane */
byte inbound;    /* the receiver's: the lane of the sender's latest RESUME */
byte first;      /* the sender's oldest unacknowledged message */
byte next;       /* and the next that its lane is to take */
byte received;
byte duplicates;

inline send(channel, what, number) {
    if
    :: is_cut[epoch[_pid]] -> skip
    :: else -> channel!what(number)
    fi
}

#define LANE_OF_OWN ((epoch[_pid] | 1) + 1 + _pid)
#ifdef NO_TIE_BREAK
#define IS_LATER(lane) ((lane | 1) > (epoch[_pid] | 1))
#else
#define IS_LATER(lane) (lane > epoch[_pid])
#endif

inline resume_sending() {
    epoch[0] = lane;
#ifndef NO_REPLAY
    next = first;
#endif
    send(to_receiver[epoch[_pid]], RESUME, next)
}

active proctype sender() {
    byte lane, value;
    mtype kind;
end:
    do
    :: atomic { next < MESSAGES -> send(to_receiver[epoch[_pid]], DATA, next); next++ }
    :: atomic { is_cut[epoch[0]] -> lane = LANE_OF_OWN; resume_sending(); lane = 0 }
    :: atomic {
        if
        :: to_sender[0]?kind(value) -> lane = 0
        :: to_sender[2]?kind(value) -> lane = 2
        :: to_sender[3]?kind(value) -> lane = 3
        :: to_sender[4]?kind(value) -> lane = 4
        :: to_sender[5]?kind(value) -> lane = 5
        fi;
        if
        :: kind == RESUME && IS_LATER(lane) -> resume_sending()
        :: kind == ACK && value > first -> first = value
        :: else
        fi;
        lane = 0; value = 0; kind = 0
    }
    od
}

active proctype receiver() {
    byte lane, value;
    mtype kind;
end:
    do
    :: atomic { is_cut[epoch[1]] -> epoch[1] = LANE_OF_OWN; send(to_sender[epoch[_pid]], RESUME, 0) }
    :: atomic {
        if
        :: to_receiver[0]?kind(value) -> lane = 0
        :: to_receiver[2]?kind(value) -> lane = 2
        :: to_receiver[3]?kind(value) -> lane = 3
        :: to_receiver[4]?kind(value) -> lane = 4
        :: to_receiver[5]?kind(value) -> lane = 5
        fi;
        if
#ifdef ANY_RESUME
        :: kind == RESUME ->
#else
        :: kind == RESUME && lane > inbound ->
#endif
            assert(value <= received);
            inbound = lane;
#ifndef NO_DUPLICATE_CHECK
            duplicates = received - value;
#endif
            if
            :: IS_LATER(lane) -> epoch[1] = lane; send(to_sender[epoch[_pid]], RESUME, 0)
            :: else
            fi
        :: kind == DATA && lane == inbound && duplicates > 0 -> duplicates--
        :: kind == DATA && lane == inbound && duplicates == 0 ->
            assert(value == received);
            received++;
            send(to_sender[epoch[_pid]], ACK, received)
        :: else
        fi;
        lane = 0; value = 0; kind = 0
    }
    od
}

/* What is sent on a lane after its cut is lost. */
active proctype network() {
    byte lane;
end:
    do
    :: atomic {
        cuts < CUTS ->
        if
        :: lane = epoch[0]
        :: lane = epoch[1]
        fi;
        is_cut[lane] = true;
        cuts++;
        lane = 0
    }
    :: atomic { timeout -> assert(received == MESSAGES && epoch[0] == epoch[1]); break }
    :: atomic { cuts < CUTS -> cuts = CUTS }
    od
}
