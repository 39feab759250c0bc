#include "fork.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

static pthread_once_t ucs_fork_once   = PTHREAD_ONCE_INIT;
static pthread_mutex_t ucs_fork_mutex = PTHREAD_MUTEX_INITIALIZER;
static unsigned ucs_generation;

/* By descriptor, each withheld socket's inode, or 0. A program may close descriptors behind our
 * back, and what then takes the number must be left alone. */
static ino_t *ucs_withheld;
static size_t ucs_withheld_size;
static size_t ucs_num_withheld;

static bool ucs_is_withheld(int fd)
{
    struct stat status;

    return ucs_withheld[fd] != 0 && fstat(fd, &status) == 0 &&
           (S_ISSOCK(status.st_mode) || S_ISCHR(status.st_mode)) &&
           status.st_ino == ucs_withheld[fd];
}

static void ucs_fork_prepare(void)
{
    pthread_mutex_lock(&ucs_fork_mutex);
}

static void ucs_fork_enter_child(void)
{
    int error = errno;
    int dead  = -1;

    for (int fd = 0; (size_t)fd < ucs_withheld_size; fd++) {
        if (ucs_is_withheld(fd)) {
            if (dead < 0) {
                close(fd); /* so that the open cannot lack a descriptor */
                int first = open("/", O_PATH | O_CLOEXEC);
                if (first != fd && first >= 0) {
                    dup3(first, fd, O_CLOEXEC);
                    close(first);
                }
                dead = first >= 0 ? fd : -1;
            } else {
                dup3(dead, fd, O_CLOEXEC);
            }
        }
        ucs_withheld[fd] = 0;
    }
    ucs_num_withheld = 0;
    ucs_generation++;
    pthread_mutex_unlock(&ucs_fork_mutex);
    errno = error;
}

static void ucs_fork_install(void)
{
    pthread_atfork(ucs_fork_prepare, ucs_fork_unlock, ucs_fork_enter_child);
}

unsigned ucs_fork_generation(void)
{
    pthread_once(&ucs_fork_once, ucs_fork_install);
    return ucs_generation;
}

void ucs_fork_lock(void)
{
    int error = errno;

    pthread_once(&ucs_fork_once, ucs_fork_install);
    pthread_mutex_lock(&ucs_fork_mutex);
    errno = error;
}

void ucs_fork_unlock(void)
{
    pthread_mutex_unlock(&ucs_fork_mutex);
}

int ucs_fork_withhold(int fd)
{
    struct stat status;

    if (fd < 0 || fstat(fd, &status) != 0) {
        return fd;
    }
    if ((size_t)fd >= ucs_withheld_size) {
        size_t size  = 2 * (size_t)fd + 16;
        ino_t *table = realloc(ucs_withheld, size * sizeof(*table));
        if (table == NULL) {
            close(fd);
            errno = ENOMEM;
            return -1;
        }
        memset(table + ucs_withheld_size, 0, (size - ucs_withheld_size) * sizeof(*table));
        ucs_withheld      = table;
        ucs_withheld_size = size;
    }
    ucs_num_withheld += ucs_withheld[fd] == 0 && status.st_ino != 0;
    ucs_withheld[fd] = status.st_ino;
    return fd;
}

void ucs_fork_forget(int fd)
{
    if ((size_t)fd < ucs_withheld_size && ucs_withheld[fd] != 0) {
        ucs_withheld[fd] = 0;
        ucs_num_withheld--;
    }
    if (ucs_num_withheld == 0) {
        free(ucs_withheld);
        ucs_withheld      = NULL;
        ucs_withheld_size = 0;
    }
}

void ucs_fork_shut_down_withheld(void)
{
    for (int fd = 0; (size_t)fd < ucs_withheld_size; fd++) {
        if (ucs_is_withheld(fd)) {
            shutdown(fd, SHUT_RDWR);
        }
    }
}
