/* The rest of rdma-core's entry points: one that fell through to the real library would crash on
 * this device's objects. They ignore their arguments, so rdma-core's headers are left out. */
#include <errno.h>
#include <stddef.h>
#include <sys/types.h>

#define SIM_ANSWER(type, name, answer) \
    __attribute__((visibility("default"))) type name(void); \
    type name(void) \
    { \
        return answer; \
    }

#define SIM_NO_OBJECT(name) SIM_ANSWER(void *, name, (errno = EOPNOTSUPP, NULL))
#define SIM_NO_EFFECT(name) SIM_ANSWER(int, name, errno = EOPNOTSUPP)
#define SIM_NO_NUMBER(name) SIM_ANSWER(ssize_t, name, -(errno = EOPNOTSUPP))

/* NOLINTBEGIN(bugprone-reserved-identifier) */
SIM_NO_OBJECT(ibv_alloc_buf)
SIM_NO_OBJECT(ibv_alloc_dmah)
SIM_NO_OBJECT(ibv_create_ah_from_wc)
SIM_NO_OBJECT(ibv_create_comp_cntr)
SIM_NO_OBJECT(ibv_import_device)
SIM_NO_OBJECT(ibv_import_dm)
SIM_NO_OBJECT(ibv_import_mr)
SIM_NO_OBJECT(ibv_import_pd)
SIM_NO_OBJECT(ibv_reg_buf_mr)
SIM_NO_OBJECT(ibv_reg_mr_ex)
SIM_NO_OBJECT(efadv_create_comp_cntr)
SIM_NO_OBJECT(efadv_create_driver_qp)
SIM_NO_OBJECT(efadv_qp_from_ibv_qp_ex)
SIM_NO_EFFECT(_ibv_query_comp_cntr_caps)
SIM_NO_EFFECT(ibv_attach_mcast)
SIM_NO_EFFECT(ibv_detach_mcast)
SIM_NO_EFFECT(ibv_modify_srq)
SIM_NO_EFFECT(ibv_query_srq)
SIM_NO_EFFECT(ibv_qp_attach_comp_cntr)
SIM_NO_EFFECT(ibv_query_ece)
SIM_NO_EFFECT(ibv_set_ece)
SIM_NO_EFFECT(ibv_query_port_speed)
SIM_NO_EFFECT(ibv_resize_cq)
SIM_NO_EFFECT(efadv_query_cq)
SIM_NO_EFFECT(efadv_query_mr)
SIM_NO_EFFECT(efadv_query_qp_wqs)
SIM_NO_NUMBER(ibv_init_ah_from_wc)
SIM_NO_NUMBER(ibv_rereg_mr)
SIM_NO_NUMBER(ibv_resolve_eth_l2_from_gid)
SIM_NO_NUMBER(efadv_get_max_rq_depth)
SIM_NO_NUMBER(efadv_get_max_sq_depth)
/* NOLINTEND(bugprone-reserved-identifier) */

SIM_ANSWER(int, ibv_ack_async_event, 0)
SIM_ANSWER(int, ibv_fork_init, 0)
SIM_ANSWER(int, ibv_get_pkey_index, 0)
SIM_ANSWER(int, ibv_query_qp_data_in_order, 0)
SIM_ANSWER(int, ibv_is_fork_initialized, 2 /* IBV_FORK_UNNEEDED */)
SIM_ANSWER(const char *, ibv_wc_status_str, "a work request failed")
