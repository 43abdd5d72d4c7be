/* Compiles CUDA kernels with NVRTC, which is loaded when first needed. */
#ifndef INGOT_DRIVER_NVRTC_H
#define INGOT_DRIVER_NVRTC_H

#include "driver/jobs.h"
#include "target/target.h"

/* One solution of one kernel, compiled for one machine. */
typedef struct {
    const Kernel *kernel;
    const Machine *machine;
    const Solution *solution;

    const char *source;
    const Job *job;  /* that fills in what follows; NULL when the cache had it */
    Bytes cubin;     /* its `data` is NULL if the compilation failed */
    const char *ptx; /* without comments */
    const char *log; /* NVRTC's and ptxas's messages */
} Image;

/* Loads NVRTC, or says how to get it. */
void nvrtc_require(Arena *a);
void *nvrtc_open_library(Arena *a); /* its first step, which gives a handle from dlopen */

/* Takes the image from the cache, or adds a job that compiles it. */
Image *nvrtc_compile(Jobs *jobs, const Kernel *k, const Machine *m, const Solution *s);

#endif
