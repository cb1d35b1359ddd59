/* For daemon_shutdowns.py: a thread that allocates without the GIL, and a way to stop it at
 * any instruction for the whole of the interpreter's shutdown, as a busy scheduler can. */
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#include "driver.h"

static pthread_t churner;
static sem_t warm, frozen, thawed, survived;
static atomic_int is_thawed;

void allocate(void) {
    CUdeviceptr address;
    CHECK(cuMemAlloc_v2(&address, 4096));
    CHECK(cuMemFree_v2(address));
}

void churn(void) {
    churner = pthread_self();
    allocate();
    sem_post(&warm);
    while (!is_thawed) allocate();
    for (int i = 0; i < 10; i++) allocate();
    sem_post(&survived);
    for (;;) pause();
}

static void hold(int signal) {
    /* With a limit, as the thread may have been stopped inside `malloc`. */
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    limit.tv_nsec += 200000000;
    limit.tv_sec += limit.tv_nsec / 1000000000;
    limit.tv_nsec %= 1000000000;
    sem_post(&frozen);
    sem_timedwait(&thawed, &limit);
}

static void thaw(void) {
    is_thawed = 1;
    sem_post(&thawed);
    sem_wait(&survived);
}

void freeze_after(int microseconds) {
    sem_wait(&warm);
    usleep(microseconds);
    signal(SIGUSR1, hold);
    pthread_kill(churner, SIGUSR1);
    sem_wait(&frozen);
    atexit(thaw);
}

__attribute__((constructor)) static void start(void) {
    sem_t *all[] = {&warm, &frozen, &thawed, &survived};
    for (int i = 0; i < 4; i++) sem_init(all[i], 0, 0);
}
