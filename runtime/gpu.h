/* The CUDA backend's parts: the device (gpu.c), kernels (gpu_kernel.c) and graphs (gpu_graph.c).
 * Everything here is called with the device's context current. */
#ifndef INGOT_RUNTIME_GPU_H
#define INGOT_RUNTIME_GPU_H

#include "budget.h"
#include "cuda_api.h"
#include "model.h"

#pragma GCC visibility push(hidden)

enum { MAX_TENSOR_MAPS = 16 };

typedef struct {
    const ingot_code *code;
    CUmodule module;
    CUfunction function;
    char *workspace; /* a replacement's own; else the plan gives each command one */
} GpuKernel;

/* Shared.device. */
typedef struct {
    CUdevice device;
    CUcontext context; /* the primary one, which other libraries in the process use too */
    int driver_version;
    GpuKernel *kernels;
    uint64_t code_bytes;
} GpuDevice;

/* An entry's first `command_count` commands. It may be dropped and built again at any time. */
typedef struct {
    Tenant tenant; /* first, so that a tenant is its graph */
    ingot_model *model;
    int entry, command_count;
    CUgraph graph;
    CUgraphExec exec; /* NULL while it is not built */
    CUgraphNode *nodes;
    char **ports;    /* the addresses that its nodes hold */
    int *port_users; /* the commands that have a port among their arguments */
    int port_user_count;
} GpuGraph;

/* ingot_model.device. */
typedef struct {
    CUstream own;
    CUstream stream; /* of the current call, or the last */
    bool busy;       /* work may still be queued on `stream` */
    CUevent done;    /* orders a call after the last one, on another stream */
    bool done_is_recorded;
    CUevent start, stop;
    GpuGraph *graphs;        /* one for each entry */
    GpuKernel *replacements; /* NULL, or one for each kernel, set where it has code */

    /* Room for one kernel's parameters, which the driver copies. */
    void **parameters;
    char **addresses;
} Gpu;

static inline CUdeviceptr device_pointer(const char *address)
{
    return (uintptr_t)address;
}

ingot_status ingot_gpu_allocate(const Shared *shared, uint64_t bytes, char **address);
void ingot_gpu_free(char *address);

/* After a failed load, the kernel is still to be unloaded. */
ingot_status ingot_kernel_load(GpuKernel *k, const char *name, const ingot_code *code);
void ingot_kernel_unload(GpuKernel *k);

/* One command with the current call's addresses. It lasts until the instance's next. */
typedef struct {
    CUtensorMap maps[MAX_TENSOR_MAPS];
    CUDA_KERNEL_NODE_PARAMS node;
    CUlaunchAttribute cluster;
    bool clustered;
} Launch;

ingot_status ingot_launch_prepare(ingot_model *m, int entry, int command, Launch *launch);
ingot_status ingot_launch_alone(ingot_model *m, int entry, int command);

/* After a failed init, the graph is still to be freed. */
ingot_status ingot_graph_init(GpuGraph *g, ingot_model *m, int entry, int command_count);
void ingot_graph_free(GpuGraph *g);

/* Builds the graph, or patches it, for the current call's addresses. It runs nothing. */
ingot_status ingot_graph_prepare(GpuGraph *g);
void ingot_graph_drop(GpuGraph *g);

/* Queues the graph's commands, in the way that the instance's options ask for. */
ingot_status ingot_graph_run(GpuGraph *g);

#pragma GCC visibility pop

#endif
