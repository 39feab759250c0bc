/* One put in pieces, whose errands the target runs or the origin recalls, while another thread of
 * the target ends the region. No piece may be written twice, after the put has ended, or after the
 * region has. Each -D switch removes one rule. */

#define PIECES 2
#define ORIGIN 0
#define TARGET 1

byte turn;
bool running;
byte writes[PIECES];
bool gate[2];
bool wiped, ended, put_over;

inline copy(who, piece) {
#ifdef CHECK_BEFORE_GATE
    allowed = !wiped;
    gate[who] = true;
#else
    gate[who] = true;
    allowed = !wiped;
#endif
    if
    :: allowed -> atomic { assert(!ended && !put_over && writes[piece] == 0); writes[piece]++ }
    :: else
    fi;
    gate[who] = false
}

active proctype target() {
    byte piece;
    bool allowed, is_ours;

    for (piece : 0 .. PIECES - 1) {
#ifdef NO_CLAIM
        is_ours = (turn == piece);
#else
        atomic { is_ours = (turn == piece); running = is_ours };
#endif
        if
        :: is_ours ->
           copy(TARGET, piece);
           atomic { turn = (turn == piece && allowed -> turn + 1 : turn); running = false }
        :: else
        fi
    }
}

active proctype origin() {
    byte piece;
    bool allowed;

    atomic { !running -> piece = turn; turn = PIECES };
    do
    :: piece < PIECES -> copy(ORIGIN, piece); piece++
    :: else -> break
    od;
    assert(wiped || (writes[0] == 1 && writes[1] == 1));
    put_over = true
}

active proctype unmapper() {
    wiped = true;
#ifndef NO_WAIT_FOR_GATES
    !gate[ORIGIN];
    !gate[TARGET];
#endif
    ended = true
}
