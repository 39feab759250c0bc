/* Tagged messages between two processes: a receive by tag, and one of unknown tag and length. */
#include "common.h"

#include <string.h>

enum {
    TAG_GREETING = 1,
    TAG_NUMBER   = 2
};

static void send_both(ucp_ep_h ep)
{
    const char *greeting = "hello";
    int number           = 42;

    CHECK(finish(ucp_tag_send_nbx(ep, greeting, strlen(greeting) + 1, TAG_GREETING, &defaults)));
    CHECK(finish(ucp_tag_send_nbx(ep, &number, sizeof(number), TAG_NUMBER, &defaults)));
}

static void receive_both(void)
{
    ucp_tag_recv_info_t info;
    ucp_tag_message_h message;
    int number;

    /* A mask of all ones asks for this very tag, so the later message is taken first. */
    CHECK(finish(
        ucp_tag_recv_nbx(worker, &number, sizeof(number), TAG_NUMBER, UINT64_MAX, &defaults)));

    /* A mask of 0 matches any. */
    while ((message = ucp_tag_probe_nb(worker, 0, 0, 1, &info)) == NULL) {
        ucp_worker_progress(worker);
    }
    char *text = malloc(info.length);
    CHECK(text != NULL ? UCS_OK : UCS_ERR_NO_MEMORY);
    CHECK(finish(ucp_tag_msg_recv_nbx(worker, text, info.length, message, &defaults)));
    printf("received %d, then \"%s\" with tag %d\n", number, text, (int)info.sender_tag);
    free(text);
}

int main(void)
{
    ucp_ep_h ep;

    if (start_pair(UCP_FEATURE_TAG, &ep) == 0) {
        receive_both();
    } else {
        send_both(ep);
    }
    return stop_pair(ep);
}
