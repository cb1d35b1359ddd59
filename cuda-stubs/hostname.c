/* A preload that names the machine GPUSIM_HOSTNAME, which needs no privilege. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

int uname(struct utsname *system) {
    int result = syscall(SYS_uname, system);
    const char *name = getenv("GPUSIM_HOSTNAME");
    if (result == 0 && name) snprintf(system->nodename, sizeof system->nodename, "%s", name);
    return result;
}

int gethostname(char *name, size_t length) {
    struct utsname system;
    if (uname(&system) != 0) return -1;
    if (strlen(system.nodename) >= length) {
        errno = ENAMETOOLONG;
        return -1;
    }
    strcpy(name, system.nodename);
    return 0;
}
