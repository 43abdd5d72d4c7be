/* The CUDA backend's instances: their memory, and the order of their calls across streams. */
#include "gpu.h"

/* The order of calls. An event carries it from one stream to the next. A caller may destroy its
 * stream once a call returns, so there the event is recorded at once; on the streams that last, it
 * is recorded only when the stream changes, and a repeated call is one graph launch. */

static ingot_status record_done(Gpu *gpu)
{
    if (!gpu->done_is_recorded)
        TRY(CUDA(EventRecord, gpu->lanes[0].done, gpu->stream));
    gpu->done_is_recorded = true;
    return INGOT_OK;
}

/* Any other handle may name another stream by the next call: a new one, or another thread's. Once
 * the instance is in a caller's graph, a replay may come between any two calls. */
static bool lasts(const ingot_model *m, CUstream stream)
{
    const Gpu *gpu = m->device;

    return !m->replayed && (!stream || stream == gpu->lanes[0].stream);
}

static ingot_status switch_stream(ingot_model *m, CUstream stream)
{
    Gpu *gpu = m->device;

    if (gpu->busy && (stream != gpu->stream || !lasts(m, stream))) {
        TRY(record_done(gpu));
        TRY(CUDA(StreamWaitEvent, stream, gpu->lanes[0].done, 0));
    }
    gpu->stream = stream;
    gpu->busy = true;
    gpu->done_is_recorded = false;
    return INGOT_OK;
}

/* A captured call waits for the event and records it in nodes of the caller's graph, so that each
 * replay takes its turn like a call. */
static ingot_status enter_capture(ingot_model *m, CUstream stream)
{
    Gpu *gpu = m->device;
    CUstreamCaptureStatus status;
    uint64_t id;

    if (m->program->fence_bytes)
        return FAIL(INGOT_BAD_ARGUMENT, "a guarded program waits after each kernel, so it cannot "
                                        "be called while its stream is being captured");
    TRY(CUDA(StreamGetCaptureInfo_v3, stream, &status, &id, NULL, NULL, NULL, NULL));

    /* The default stream is closed while a stream that synchronises with it is captured. */
    if (!gpu->stream && ingot_cuda.StreamIsCapturing(NULL, &status) != CUDA_SUCCESS)
        gpu->done_is_recorded = true;
    TRY(record_done(gpu));
    if (m->replayed && id == gpu->capture_id)
        TRY(CUDA(StreamWaitEvent, stream, gpu->captured, 0));
    else
        TRY(CUDA(StreamWaitEvent, stream, gpu->lanes[0].done, CU_EVENT_WAIT_EXTERNAL));
    gpu->capturing = stream;
    gpu->capture_id = id;
    m->replayed = gpu->busy = true;
    return INGOT_OK;
}

static ingot_status leave_capture(Gpu *gpu)
{
    CUstream stream = gpu->capturing;

    gpu->capturing = NULL;
    TRY(CUDA(EventRecordWithFlags, gpu->lanes[0].done, stream, CU_EVENT_RECORD_EXTERNAL));
    return CUDA(EventRecord, gpu->captured, stream);
}

static ingot_status enter_stream(ingot_model *m, void *stream)
{
    Gpu *gpu = m->device;
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;

    if (stream == OWN_STREAM)
        return switch_stream(m, gpu->lanes[0].stream);
    if (stream)
        TRY(CUDA(StreamIsCapturing, stream, &status));
    return status == CU_STREAM_CAPTURE_STATUS_NONE ? switch_stream(m, stream)
                                                   : enter_capture(m, stream);
}

static ingot_status gpu_enter(ingot_model *m, void *stream)
{
    TRY(ingot_gpu_push(device_of(m, 0)));

    const ingot_status status = enter_stream(m, stream);

    return status == INGOT_OK ? status : ingot_gpu_pop(status);
}

static ingot_status gpu_leave(ingot_model *m)
{
    Gpu *gpu = m->device;

    if (gpu->capturing)
        return ingot_gpu_pop(leave_capture(gpu));
    return ingot_gpu_pop(lasts(m, gpu->stream) ? INGOT_OK : record_done(gpu));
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

/* A copy this small from pageable memory goes into the stream's own commands, and waits for
 * nothing. A captured one would read the host's memory at each replay, so there the words are set
 * instead. */
static ingot_status gpu_copy_words(ingot_model *m, char *to, const int64_t *words, int count)
{
    const Gpu *gpu = m->device;

    if (!gpu->capturing)
        return gpu_copy_in(m, to, words, count * sizeof *words);
    TRY(CUDA(MemsetD32Async, device_pointer(to), 0, 2 * (size_t)count, gpu->capturing));
    for (int i = 0; i < 2 * count; i++) {
        const uint32_t half = (uint32_t)((uint64_t)words[i / 2] >> i % 2 * 32);

        if (half)
            TRY(CUDA(MemsetD32Async, device_pointer(to + i * sizeof half), half, 1,
                     gpu->capturing));
    }
    return INGOT_OK;
}

static ingot_status gpu_fill(ingot_model *m, char *to, unsigned char value, uint64_t bytes)
{
    const Gpu *gpu = m->device;

    return CUDA(MemsetD8Async, device_pointer(to), value, bytes, gpu->stream);
}

static ingot_status gpu_run(ingot_model *m, int schedule)
{
    const Gpu *gpu = m->device;

    if (gpu->capturing)
        return ingot_graph_lend(&gpu->graphs[schedule], gpu->capturing);
    return ingot_graph_run(&gpu->graphs[schedule]);
}

/* Instances. */

static ingot_status create_event(unsigned flags, CUevent *event)
{
    CUevent made;

    TRY(CUDA(EventCreate, &made, flags));
    *event = made;
    return INGOT_OK;
}

static ingot_status create_lane(ingot_model *m, int index)
{
    Lane *lane = &((Gpu *)m->device)->lanes[index];
    CUstream stream;

    TRY(CUDA(StreamCreate, &stream, CU_STREAM_NON_BLOCKING));
    lane->stream = stream;
    TRY(create_event(CU_EVENT_DISABLE_TIMING, &lane->done));
    return ingot_gpu_allocate(device_of(m, index), place_bytes(m->program, index, INGOT_ARENA),
                              &m->arenas[index]);
}

/* Under a budget, a graph is built when it is first called. NCCL may connect while it is captured,
 * and would wait there for a rank that has failed. */
static ingot_status create_graphs(ingot_model *m)
{
    const ingot_program *p = m->program;
    const ingot_options *options = &m->shared->options;
    const Gpu *gpu = m->device;
    const bool now = !options->sequential && !options->graph_budget && !p->fence_bytes;

    for (int e = 0; e < p->schedule_count; e++) {
        TRY(ingot_graph_init(&gpu->graphs[e], m, e, p->schedules[e].command_count));
        ingot_stage_ports(m, e);
        if (!now || !p->schedules[e].command_count)
            continue;
        TRY(ingot_ranks_agree(&m->shared->ranks, INGOT_OK));
        TRY(ingot_graph_prepare(&gpu->graphs[e]));
    }
    return INGOT_OK;
}

/* The fault words are host memory that kernels write to, so reading them costs no copy. */
static ingot_status create_on_first_device(ingot_model *m)
{
    const uint64_t *bytes = m->program->region_bytes;
    const GpuShared *g = m->shared->device;
    Gpu *gpu = m->device;

    m->stats.device = g->devices[0].ordinal;
    gpu->stream = gpu->lanes[0].stream;
    TRY(create_event(CU_EVENT_DISABLE_TIMING, &gpu->captured));
    TRY(create_event(CU_EVENT_DEFAULT, &gpu->start));
    TRY(create_event(CU_EVENT_DEFAULT, &gpu->stop));
    TRY(ingot_gpu_allocate_pinned(FAULT_BYTES, (void **)&m->fault));
    memset(m->fault, 0, FAULT_BYTES);
    TRY(ingot_gpu_allocate(g->devices, bytes[INGOT_STATE], &m->state));
    TRY(ingot_gpu_allocate(g->devices, bytes[INGOT_STAGING], &m->staging));
    if (m->state)
        TRY(gpu_fill(m, m->state, 0, bytes[INGOT_STATE]));

    const uint64_t free_before = ingot_gpu_free_bytes();

    TRY(create_graphs(m));
    m->stats.driver_bytes = g->code_bytes + ingot_gpu_taken_since(free_before);
    return gpu_wait(m);
}

static ingot_status gpu_create(ingot_model *m)
{
    const int addresses = most_arguments(m->program) + 2; /* the workspace and the fault word */
    const GpuShared *g = m->shared->device;
    Gpu *gpu = m->device = NEW_ARRAY(Gpu, 1);

    if (!gpu)
        return FAIL_NO_MEMORY();
    gpu->graphs = NEW_ARRAY(GpuGraph, m->program->schedule_count);
    gpu->addresses = NEW_ARRAY(char *, addresses);
    gpu->parameters = NEW_ARRAY(void *, addresses + MAX_TENSOR_MAPS + INGOT_MAX_NUMBERS);
    if (!gpu->graphs || !gpu->addresses || !gpu->parameters)
        return FAIL_NO_MEMORY();
    TRY(ingot_gpu_check_room(m->shared, INGOT_STATE));
    for (int i = 0; i < g->count; i++) {
        TRY(ingot_gpu_push(&g->devices[i]));
        TRY(ingot_gpu_pop(create_lane(m, i)));
    }
    TRY(ingot_gpu_push(g->devices));
    return ingot_gpu_pop(create_on_first_device(m));
}

static void destroy_event(CUevent event)
{
    if (event)
        ingot_cuda.EventDestroy_v2(event);
}

/* All the instance's work ends on the first device. */
static void destroy_on_first_device(ingot_model *m)
{
    Gpu *gpu = m->device;

    if (gpu->lanes[0].stream) {
        switch_stream(m, gpu->lanes[0].stream);
        ingot_cuda.StreamSynchronize(gpu->lanes[0].stream);
    }
    for (int e = 0; gpu->graphs && e < m->program->schedule_count; e++)
        ingot_graph_free(&gpu->graphs[e]);
    for (int k = 0; gpu->replacements && k < m->program->kernel_count; k++)
        ingot_kernel_unload(&gpu->replacements[k]);
    ingot_gpu_free(m->staging);
    ingot_gpu_free(m->state);
    if (m->fault)
        ingot_cuda.MemFreeHost(m->fault);
    destroy_event(gpu->captured);
    destroy_event(gpu->start);
    destroy_event(gpu->stop);
}

static void destroy_lane(void *owner, int index)
{
    ingot_model *m = owner;
    const Lane *lane = &((Gpu *)m->device)->lanes[index];

    if (index == 0)
        destroy_on_first_device(m);
    ingot_gpu_free(m->arenas[index]);
    destroy_event(lane->done);
    if (lane->stream)
        ingot_cuda.StreamDestroy_v2(lane->stream);
}

static void gpu_destroy(ingot_model *m)
{
    const GpuShared *g = m->shared->device;
    Gpu *gpu = m->device;

    if (!gpu)
        return;
    for (int i = 0; i < g->count; i++)
        ingot_gpu_tidy(&g->devices[i], destroy_lane, m, i);
    free(gpu->replacements);
    free(gpu->parameters);
    free(gpu->addresses);
    free(gpu->graphs);
    free(gpu);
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

static ingot_status gpu_time(ingot_model *m, int schedule, int commands, int calls, double *us)
{
    const Gpu *gpu = m->device;
    GpuGraph prefix;

    if (commands == gpu->graphs[schedule].command_count)
        return time_graph(&gpu->graphs[schedule], calls, us);

    ingot_status status = ingot_graph_init(&prefix, m, schedule, commands);

    if (status == INGOT_OK)
        status = time_graph(&prefix, calls, us);
    ingot_graph_free(&prefix);
    return status;
}

static ingot_status gpu_replace_kernel(ingot_model *m, int kernel, const ingot_code *code)
{
    Gpu *gpu = m->device;

    if (((const GpuShared *)m->shared->device)->count > 1)
        return FAIL(INGOT_BAD_ARGUMENT, "kernels are replaced only in a program on one device");
    if (!gpu->replacements && !(gpu->replacements = NEW_ARRAY(GpuKernel, m->program->kernel_count)))
        return FAIL_NO_MEMORY();
    TRY(gpu_wait(m));
    for (int e = 0; e < m->program->schedule_count; e++)
        ingot_graph_drop(&gpu->graphs[e]);

    GpuKernel *k = &gpu->replacements[kernel];

    ingot_kernel_unload(k);
    if (!code)
        return INGOT_OK;

    ingot_status status = ingot_kernel_load(k, m->program->kernels[kernel].name, code);

    if (status == INGOT_OK)
        status = ingot_gpu_allocate(device_of(m, 0), code->workspace_bytes, &k->workspace);
    if (status != INGOT_OK)
        ingot_kernel_unload(k);
    return status;
}

const struct ingot_backend ingot_cuda_backend = {
    .open = ingot_gpu_open,
    .connect = ingot_nccl_connect,
    .close = ingot_gpu_close,
    .create = gpu_create,
    .destroy = gpu_destroy,
    .enter = gpu_enter,
    .leave = gpu_leave,
    .load_weights = ingot_gpu_load_weights,
    .copy_in = gpu_copy_in,
    .copy_out = gpu_copy_out,
    .copy_words = gpu_copy_words,
    .fill = gpu_fill,
    .run = gpu_run,
    .step = ingot_launch_alone,
    .wait = gpu_wait,
    .time = gpu_time,
    .replace_kernel = gpu_replace_kernel,
};
