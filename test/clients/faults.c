/* Preloaded into the tools, so that their checks have something to find. FAULT names the fault:
 *   cma      cross-memory copies are denied, as in many containers
 *   corrupt  each tagged message leaves with one bit changed */
#include <dlfcn.h>
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static bool has_fault(const char *name)
{
    const char *fault = getenv("FAULT");

    return fault != NULL && strcmp(fault, name) == 0;
}

ssize_t process_vm_readv(pid_t pid, const struct iovec *local, unsigned long local_count,
                         const struct iovec *remote, unsigned long remote_count,
                         unsigned long flags)
{
    if (has_fault("cma")) {
        errno = EPERM;
        return -1;
    }
    return syscall(SYS_process_vm_readv, pid, local, local_count, remote, remote_count, flags);
}

void *ucp_tag_send_nbx(void *ep, unsigned char *buffer, size_t count, uint64_t tag, void *param)
{
    __typeof__(ucp_tag_send_nbx) *real = dlsym(RTLD_NEXT, "ucp_tag_send_nbx");

    if (count > 0 && has_fault("corrupt")) {
        buffer[count / 2] &= 0xfe;
    }
    return real(ep, buffer, count, tag, param);
}
