/* Starts /bin/true again and again, with each of two preloads in turn, and prints the median
 * microseconds from spawn to exit for each.
 *
 *     process_start FIRST.so SECOND.so */
#define _GNU_SOURCE
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>

enum { RUNS = 2001 };

static double run(const char *preload) {
    char *arguments[] = {"true", NULL}, *environment[] = {NULL, NULL};
    struct timespec start, end;
    pid_t child;
    int status;
    if (asprintf(&environment[0], "LD_PRELOAD=%s", preload) < 0) abort();
    clock_gettime(CLOCK_MONOTONIC, &start);
    if (posix_spawn(&child, "/bin/true", NULL, NULL, arguments, environment) != 0) abort();
    if (waitpid(child, &status, 0) != child || status != 0) abort();
    clock_gettime(CLOCK_MONOTONIC, &end);
    free(environment[0]);
    return (end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3;
}

static int ascending(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

int main(int count, char **arguments) {
    static double times[2][RUNS];
    if (count != 3) return 2;
    for (int index = 0; index < 2 * RUNS; index++) {
        times[index % 2][index / 2] = run(arguments[1 + index % 2]);
    }
    for (int which = 0; which < 2; which++) {
        qsort(times[which], RUNS, sizeof(double), ascending);
        printf("%f\n", times[which][RUNS / 2]);
    }
    return 0;
}
