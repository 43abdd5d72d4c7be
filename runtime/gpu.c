/* The CUDA backend: choosing a device, memory, and the order of calls across streams. */
#include "gpu.h"

enum { UPLOAD_PIECE_BYTES = 4 << 20 };

/* Memory. */

static uint64_t free_bytes(void)
{
    size_t available;
    size_t total;

    return ingot_cuda.MemGetInfo_v2(&available, &total) == CUDA_SUCCESS ? available : 0;
}

/* Other processes move the figure too, so it is only a guide. */
static uint64_t bytes_taken_since(uint64_t free_before)
{
    const uint64_t now = free_bytes();

    return now && now < free_before ? free_before - now : 0;
}

ingot_status ingot_gpu_allocate(const Shared *shared, uint64_t bytes, char **address)
{
    CUdeviceptr pointer;

    if (!bytes)
        return INGOT_OK;

    const ingot_status status = CUDA(MemAlloc_v2, &pointer, bytes);

    if (status == INGOT_OUT_OF_MEMORY)
        return FAIL(status,
                    "out of memory on GPU %d: %" PRIu64 " bytes are needed, and %" PRIu64
                    " are available",
                    shared->options.device, bytes, free_bytes());
    TRY(status);
    *address = (char *)(uintptr_t)pointer;
    return INGOT_OK;
}

void ingot_gpu_free(char *address)
{
    if (address)
        ingot_cuda.MemFree_v2(device_pointer(address));
}

/* Refuses with the whole need, where a failed allocation could name only a part. */
static ingot_status check_room(const Shared *shared, ingot_region first)
{
    const uint64_t available = free_bytes();
    uint64_t needed = 0;

    for (int region = first; region < INGOT_REGIONS; region++)
        needed += shared->program->region_bytes[region];
    if (available && needed > available)
        return FAIL(INGOT_OUT_OF_MEMORY,
                    "out of memory on GPU %d: %s needs %" PRIu64 " bytes, and %" PRIu64
                    " are available",
                    shared->options.device, shared->program->signature.name, needed, available);
    return INGOT_OK;
}

/* The device. */

static ingot_status push_context(const Shared *shared)
{
    const GpuDevice *d = shared->device;

    return CUDA(CtxPushCurrent_v2, d->context);
}

/* Passes `status` on, unless this is the first failure. */
static ingot_status pop_context(ingot_status status)
{
    CUcontext popped;
    const CUresult result = ingot_cuda.CtxPopCurrent_v2(&popped);

    return status == INGOT_OK ? ingot_cuda_status(result, "cuCtxPopCurrent") : status;
}

static ingot_status choose_machine(Shared *shared, CUdevice device)
{
    const ingot_program *p = shared->program;
    const char *wanted = shared->options.arch;
    int major;
    int minor;

    TRY(CUDA(DeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
    TRY(CUDA(DeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));

    const int capability = 10 * major + minor;

    for (int i = 0; i < p->machine_count; i++) {
        const ingot_machine *m = shared->machine = &p->machines[i];

        if ((!wanted || strcmp(wanted, m->name) == 0) &&
            (m->exact ? capability == m->capability : capability >= m->capability))
            return INGOT_OK;
    }
    return FAIL(INGOT_NO_DEVICE,
                "GPU %d is an sm_%d, which cannot run code for %s; build %s again "
                "with another --arch",
                shared->options.device, capability, wanted ? wanted : shared->machine->name,
                p->signature.name);
}

static ingot_status load_program(Shared *shared)
{
    const ingot_program *p = shared->program;
    GpuDevice *d = shared->device;
    const uint64_t free_before = free_bytes();

    TRY(check_room(shared, INGOT_WEIGHTS));
    for (int k = 0; k < p->kernel_count; k++)
        TRY(ingot_kernel_load(&d->kernels[k], p->kernels[k].name, &shared->machine->code[k]));
    d->code_bytes = bytes_taken_since(free_before);
    return ingot_gpu_allocate(shared, p->region_bytes[INGOT_WEIGHTS], &shared->weights);
}

static ingot_status gpu_open(Shared *shared)
{
    const int ordinal = shared->options.device;
    GpuDevice *d = shared->device = NEW_ARRAY(GpuDevice, 1);
    CUcontext context;
    int count;

    if (!d || !(d->kernels = NEW_ARRAY(GpuKernel, shared->program->kernel_count)))
        return FAIL_NO_MEMORY();
    TRY(ingot_cuda_load());
    TRY(CUDA(DriverGetVersion, &d->driver_version));
    TRY(CUDA(DeviceGetCount, &count));
    if (ordinal < 0 || ordinal >= count)
        return FAIL(INGOT_NO_DEVICE, "no GPU %d: this machine has %d", ordinal, count);
    TRY(CUDA(DeviceGet, &d->device, ordinal));
    TRY(choose_machine(shared, d->device));
    TRY(CUDA(DevicePrimaryCtxRetain, &context, d->device));
    d->context = context;
    TRY(push_context(shared));
    return pop_context(load_program(shared));
}

/* Tidying up goes on through failures, and leaves the message alone. */
static bool push_quietly(const GpuDevice *d)
{
    return ingot_cuda.CtxPushCurrent_v2(d->context) == CUDA_SUCCESS;
}

static void gpu_close(Shared *shared)
{
    GpuDevice *d = shared->device;

    if (!d)
        return;
    if (d->context) {
        const bool pushed = push_quietly(d);

        ingot_gpu_free(shared->weights);
        for (int k = 0; k < shared->program->kernel_count; k++)
            ingot_kernel_unload(&d->kernels[k]);
        if (pushed)
            pop_context(INGOT_DEVICE_ERROR);
        ingot_cuda.DevicePrimaryCtxRelease_v2(d->device);
    }
    free(d->kernels);
    free(d);
}

/* The order of calls. An event carries it from one stream to the next. A caller may destroy its
 * stream once a call returns, so there the event is recorded at once; on the streams that last, it
 * is recorded only when the stream changes, and a repeated call is one graph launch. */

static ingot_status record_done(Gpu *gpu)
{
    if (!gpu->done_is_recorded)
        TRY(CUDA(EventRecord, gpu->done, gpu->stream));
    gpu->done_is_recorded = true;
    return INGOT_OK;
}

static ingot_status switch_stream(Gpu *gpu, CUstream stream)
{
    /* This handle names a different stream in each thread. */
    const bool per_thread = stream == CU_STREAM_PER_THREAD;

    if (gpu->busy && (stream != gpu->stream || per_thread)) {
        TRY(record_done(gpu));
        TRY(CUDA(StreamWaitEvent, stream, gpu->done, 0));
    }
    gpu->stream = stream;
    gpu->busy = true;
    gpu->done_is_recorded = false;
    return INGOT_OK;
}

static ingot_status gpu_enter(ingot_model *m, void *stream)
{
    Gpu *gpu = m->device;

    TRY(push_context(m->shared));

    const ingot_status status = switch_stream(gpu, stream == OWN_STREAM ? gpu->own : stream);

    return status == INGOT_OK ? status : pop_context(status);
}

static ingot_status gpu_leave(ingot_model *m)
{
    Gpu *gpu = m->device;
    const bool lasts = !gpu->stream || gpu->stream == gpu->own;

    return pop_context(lasts ? INGOT_OK : record_done(gpu));
}

static ingot_status gpu_wait(ingot_model *m)
{
    const Gpu *gpu = m->device;

    return CUDA(StreamSynchronize, gpu->stream);
}

static ingot_status gpu_copy_in(ingot_model *m, char *to, const void *from, uint64_t bytes)
{
    const Gpu *gpu = m->device;

    return CUDA(MemcpyHtoDAsync_v2, device_pointer(to), from, bytes, gpu->stream);
}

static ingot_status gpu_copy_out(ingot_model *m, void *to, const char *from, uint64_t bytes)
{
    const Gpu *gpu = m->device;

    return CUDA(MemcpyDtoHAsync_v2, to, device_pointer(from), bytes, gpu->stream);
}

static ingot_status gpu_fill(ingot_model *m, char *to, unsigned char value, uint64_t bytes)
{
    const Gpu *gpu = m->device;

    return CUDA(MemsetD8Async, device_pointer(to), value, bytes, gpu->stream);
}

static ingot_status gpu_run(ingot_model *m, int entry)
{
    const Gpu *gpu = m->device;

    return ingot_graph_run(&gpu->graphs[entry]);
}

/* Instances. */

static ingot_status create_event(unsigned flags, CUevent *event)
{
    CUevent made;

    TRY(CUDA(EventCreate, &made, flags));
    *event = made;
    return INGOT_OK;
}

/* The fault word is host memory that kernels write to, so reading it costs no copy. */
static ingot_status create_handles(ingot_model *m)
{
    Gpu *gpu = m->device;
    CUstream stream;
    void *fault;

    TRY(CUDA(StreamCreate, &stream, CU_STREAM_NON_BLOCKING));
    gpu->stream = gpu->own = stream;
    TRY(create_event(CU_EVENT_DISABLE_TIMING, &gpu->done));
    TRY(create_event(CU_EVENT_DEFAULT, &gpu->start));
    TRY(create_event(CU_EVENT_DEFAULT, &gpu->stop));
    TRY(CUDA(MemHostAlloc, &fault, sizeof *m->fault,
             CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
    m->fault = fault;
    *m->fault = 0;
    return INGOT_OK;
}

/* Under a budget, a graph is built when it is first called. */
static ingot_status create_graphs(ingot_model *m)
{
    const ingot_program *p = m->program;
    const ingot_options *options = &m->shared->options;
    const Gpu *gpu = m->device;
    const bool now = !options->sequential && !options->graph_budget && !p->fence_bytes;

    for (int e = 0; e < p->signature.entry_count; e++) {
        TRY(ingot_graph_init(&gpu->graphs[e], m, e, p->schedules[e].command_count));
        ingot_stage_ports(m, e);
        if (now && p->schedules[e].command_count)
            TRY(ingot_graph_prepare(&gpu->graphs[e]));
    }
    return INGOT_OK;
}

static ingot_status create_on_device(ingot_model *m)
{
    const uint64_t *bytes = m->program->region_bytes;
    const GpuDevice *d = m->shared->device;

    TRY(check_room(m->shared, INGOT_STATE));
    TRY(create_handles(m));
    TRY(ingot_gpu_allocate(m->shared, bytes[INGOT_STATE], &m->state));
    TRY(ingot_gpu_allocate(m->shared, bytes[INGOT_ARENA], &m->arena));
    TRY(ingot_gpu_allocate(m->shared, bytes[INGOT_STAGING], &m->staging));
    if (m->state)
        TRY(gpu_fill(m, m->state, 0, bytes[INGOT_STATE]));

    const uint64_t free_before = free_bytes();

    TRY(create_graphs(m));
    m->stats.driver_bytes = d->code_bytes + bytes_taken_since(free_before);
    return gpu_wait(m);
}

static ingot_status gpu_create(ingot_model *m)
{
    const int addresses = most_arguments(m->program) + 2; /* the workspace and the fault word */
    Gpu *gpu = m->device = NEW_ARRAY(Gpu, 1);

    if (!gpu)
        return FAIL_NO_MEMORY();
    gpu->graphs = NEW_ARRAY(GpuGraph, m->program->signature.entry_count);
    gpu->addresses = NEW_ARRAY(char *, addresses);
    gpu->parameters = NEW_ARRAY(void *, addresses + MAX_TENSOR_MAPS);
    if (!gpu->graphs || !gpu->addresses || !gpu->parameters)
        return FAIL_NO_MEMORY();
    TRY(push_context(m->shared));
    return pop_context(create_on_device(m));
}

static void gpu_destroy(ingot_model *m)
{
    Gpu *gpu = m->device;

    if (!gpu)
        return;

    const bool pushed = push_quietly(m->shared->device);
    const CUevent events[] = {gpu->done, gpu->start, gpu->stop};

    if (gpu->own) {
        switch_stream(gpu, gpu->own);
        ingot_cuda.StreamSynchronize(gpu->own);
    }
    for (int e = 0; gpu->graphs && e < m->program->signature.entry_count; e++)
        ingot_graph_free(&gpu->graphs[e]);
    for (int k = 0; gpu->replacements && k < m->program->kernel_count; k++)
        ingot_kernel_unload(&gpu->replacements[k]);
    ingot_gpu_free(m->staging);
    ingot_gpu_free(m->arena);
    ingot_gpu_free(m->state);
    if (m->fault)
        ingot_cuda.MemFreeHost(m->fault);
    for (size_t i = 0; i < sizeof events / sizeof *events; i++)
        if (events[i])
            ingot_cuda.EventDestroy_v2(events[i]);
    if (gpu->own)
        ingot_cuda.StreamDestroy_v2(gpu->own);
    if (pushed)
        pop_context(INGOT_DEVICE_ERROR);
    free(gpu->replacements);
    free(gpu->parameters);
    free(gpu->addresses);
    free(gpu->graphs);
    free(gpu);
}

/* Weights pass through one small buffer. It is pageable, so a copy returns once it has been read.
 */
static ingot_status stream_weights(ingot_model *m, const WeightsFile *file, char *piece,
                                   bool upload)
{
    const ingot_options *options = &m->shared->options;
    const uint64_t total = file->header.bytes;
    uint64_t checksum = 0;

    for (uint64_t done = 0; done < total;) {
        const size_t bytes = total - done < UPLOAD_PIECE_BYTES ? total - done : UPLOAD_PIECE_BYTES;

        TRY(ingot_weights_read(file, done, piece, bytes));
        checksum += ingot_checksum(piece, bytes, done);
        if (upload)
            TRY(gpu_copy_in(m, m->shared->weights + done, piece, bytes));
        done += bytes;
        if (options->progress)
            options->progress(options->progress_context, done, total);
    }
    TRY(gpu_wait(m));
    return ingot_weights_verify(file, checksum);
}

/* Weights in use are overwritten only by a file that has been read through and found whole. */
static ingot_status gpu_load_weights(ingot_model *m, const WeightsFile *file, bool replacing)
{
    char *piece = malloc(UPLOAD_PIECE_BYTES);

    if (!piece)
        return FAIL_NO_MEMORY();

    ingot_status status = replacing ? stream_weights(m, file, piece, false) : INGOT_OK;

    if (status == INGOT_OK)
        status = stream_weights(m, file, piece, true);
    free(piece);
    return status;
}

/* Measuring. */

/* With several calls, one more goes first, so that the host is ahead when the clock starts. */
static ingot_status time_graph(GpuGraph *g, int calls, double *us)
{
    const Gpu *gpu = g->model->device;
    float ms;

    if (calls > 1)
        TRY(ingot_graph_run(g));
    else if (g->command_count && !g->model->shared->options.graph_budget)
        TRY(ingot_graph_prepare(g));
    TRY(CUDA(EventRecord, gpu->start, gpu->stream));
    for (int i = 0; i < calls; i++)
        TRY(ingot_graph_run(g));
    TRY(CUDA(EventRecord, gpu->stop, gpu->stream));
    TRY(gpu_wait(g->model));
    TRY(CUDA(EventElapsedTime, &ms, gpu->start, gpu->stop));
    *us = 1e3 * ms / calls;
    return INGOT_OK;
}

static ingot_status gpu_time(ingot_model *m, int entry, int commands, int calls, double *us)
{
    const Gpu *gpu = m->device;
    GpuGraph prefix;

    if (commands == gpu->graphs[entry].command_count)
        return time_graph(&gpu->graphs[entry], calls, us);

    ingot_status status = ingot_graph_init(&prefix, m, entry, commands);

    if (status == INGOT_OK)
        status = time_graph(&prefix, calls, us);
    ingot_graph_free(&prefix);
    return status;
}

static ingot_status gpu_replace_kernel(ingot_model *m, int kernel, const ingot_code *code)
{
    Gpu *gpu = m->device;

    if (!gpu->replacements && !(gpu->replacements = NEW_ARRAY(GpuKernel, m->program->kernel_count)))
        return FAIL_NO_MEMORY();
    TRY(gpu_wait(m));
    for (int e = 0; e < m->program->signature.entry_count; e++)
        ingot_graph_drop(&gpu->graphs[e]);

    GpuKernel *k = &gpu->replacements[kernel];

    ingot_kernel_unload(k);
    if (!code)
        return INGOT_OK;

    ingot_status status = ingot_kernel_load(k, m->program->kernels[kernel].name, code);

    if (status == INGOT_OK)
        status = ingot_gpu_allocate(m->shared, code->workspace_bytes, &k->workspace);
    if (status != INGOT_OK)
        ingot_kernel_unload(k);
    return status;
}

const struct ingot_backend ingot_cuda_backend = {
    .open = gpu_open,
    .close = gpu_close,
    .create = gpu_create,
    .destroy = gpu_destroy,
    .enter = gpu_enter,
    .leave = gpu_leave,
    .load_weights = gpu_load_weights,
    .copy_in = gpu_copy_in,
    .copy_out = gpu_copy_out,
    .fill = gpu_fill,
    .run = gpu_run,
    .step = ingot_launch_alone,
    .wait = gpu_wait,
    .time = gpu_time,
    .replace_kernel = gpu_replace_kernel,
};
