/* A clock for intervals. */
#ifndef INGOT_RUNTIME_CLOCK_H
#define INGOT_RUNTIME_CLOCK_H

#include <time.h>

static inline double ingot_now_us(void)
{
    struct timespec t;

    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec * 1e6 + (double)t.tv_nsec / 1e3;
}

#endif
