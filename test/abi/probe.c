/* Compiled against each set of headers in turn. Its debug information describes their types, and
 * its output shows what their macros and inline functions do. compare_headers.py writes NAMES,
 * which mentions every function and every constant macro. */

#include <ucm/api/ucm.h>
#include <ucp/api/ucp.h>
#include <uct/api/version.h>

#include <stdio.h>

#define SHOW(expression) printf("%s\t%lld\n", #expression, (long long)(expression))

#define SHOW_RESULT(result) \
    (SHOW(UCS_PTR_IS_ERR(result)), SHOW(UCS_PTR_IS_PTR(result)), SHOW(UCS_PTR_STATUS(result)))

#define SHOW_STATUS(status) \
    (SHOW(UCS_STATUS_IS_ERR(status)), SHOW(UCS_IS_LINK_ERROR(status)), \
     SHOW(UCS_IS_ENDPOINT_ERROR(status)), SHOW(UCS_PTR_RAW_STATUS(UCS_STATUS_PTR(status))))

static void show_status_macros(void)
{
    for (intptr_t value = -102; value <= 2; value++) {
        ucs_status_t status     = (ucs_status_t)value;
        ucs_status_ptr_t result = UCS_STATUS_PTR(status);
        printf("# with %d\n", status);
        SHOW_STATUS(status);
        SHOW_RESULT(result);
    }
}

static void show_cpu_set(void)
{
    ucs_cpu_set_t set;

    puts("# with CPUs 70 and 1023");
    UCS_CPU_ZERO(&set);
    UCS_CPU_SET(3, &set);
    UCS_CPU_SET(70, &set);
    UCS_CPU_SET(1023, &set);
    UCS_CPU_SET(1024, &set);
    UCS_CPU_CLR(3, &set);
    SHOW(set.ucs_bits[0]);
    SHOW(set.ucs_bits[1]);
    SHOW(set.ucs_bits[15]);
    SHOW(ucs_cpu_is_set(3, &set));
    SHOW(ucs_cpu_is_set(70, &set));
    SHOW(ucs_cpu_is_set(1024, &set));
    SHOW(ucs_cpu_set_find_lcs(&set));
}

int main(void)
{
#ifdef NAMES
#include NAMES
#endif

    SHOW(ucp_dt_make_contig(0));
    SHOW(ucp_dt_make_contig(24));
    SHOW(ucp_dt_make_contig(1UL << 40));
    SHOW(ucp_dt_make_iov());
#ifdef ucp_dt_make_sgl
    SHOW(ucp_dt_make_sgl());
#endif
    SHOW(UCP_VERSION(1, 9));
    SHOW(UCT_VERSION(1, 9));
    SHOW(UCS_BIT(63));
    SHOW(UCS_MASK(0));
    SHOW(UCS_MASK(63));
    show_status_macros();
    show_cpu_set();
    return 0;
}
