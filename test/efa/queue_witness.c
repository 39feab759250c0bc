/* Preloaded into a rank: says at its exit how many RC queue pairs it has made, and how many bytes
 * it has posted on RC and on UD. */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>

#define NEXT(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

static int (*provider_post)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);
static long rc_made, rc_open, rc_most, rc_bytes, ud_bytes;

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *list, struct ibv_send_wr **bad)
{
    for (const struct ibv_send_wr *wr = list; wr != NULL; wr = wr->next) {
        for (int i = 0; i < wr->num_sge; i++) {
            __atomic_add_fetch(qp->qp_type == IBV_QPT_RC ? &rc_bytes : &ud_bytes,
                               wr->sg_list[i].length, __ATOMIC_RELAXED);
        }
    }
    return provider_post(qp, list, bad);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = NEXT(ibv_open_device)(device);

    if (context != NULL) {
        provider_post          = context->ops.post_send;
        context->ops.post_send = post_send;
    }
    return context;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    struct ibv_qp *qp = NEXT(ibv_create_qp)(pd, attr);

    if (qp != NULL && qp->qp_type == IBV_QPT_RC) {
        long open = __atomic_add_fetch(&rc_open, 1, __ATOMIC_RELAXED);
        rc_most   = open > rc_most ? open : rc_most;
        rc_made++;
    }
    return qp;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    __atomic_sub_fetch(&rc_open, qp->qp_type == IBV_QPT_RC, __ATOMIC_RELAXED);
    return NEXT(ibv_destroy_qp)(qp);
}

__attribute__((destructor)) static void report(void)
{
    if (provider_post != NULL) {
        fprintf(stderr, "queues rc_made=%ld rc_most=%ld rc_bytes=%ld ud_bytes=%ld\n", rc_made,
                rc_most, rc_bytes, ud_bytes);
    }
}
