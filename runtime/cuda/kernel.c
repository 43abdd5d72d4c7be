/* Loads GPU kernels, and gathers the parameters of their launches. */
#include "gpu.h"

enum {
    PORTABLE_CLUSTER_BLOCKS = 8,

    /* Drivers up to this version set a bit in the maps of small tensors that can make loads fault.
     * CUTLASS clears it in the same cases. */
    LAST_DRIVER_WITH_MAP_FAULT = 13010,
    SMALL_TENSOR_BYTES = 128 << 10,
    SMALL_TENSOR_BIT = 21,
};

static unsigned cluster_blocks(const ingot_code *code)
{
    return code->cluster[0] * code->cluster[1] * code->cluster[2];
}

static bool is_refusal_of_code(CUresult result)
{
    return result == CUDA_ERROR_INVALID_IMAGE || result == CUDA_ERROR_NO_BINARY_FOR_GPU ||
           result == CUDA_ERROR_INVALID_PTX || result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION ||
           result == CUDA_ERROR_INVALID_SOURCE;
}

/* A cubin suits one generation of GPUs, and any driver of its own major version of CUDA or later.
 * Other GPUs compile the PTX, for which the driver must be as recent as the toolkit. */
static ingot_status load_module(CUmodule *module, const char *name, const ingot_code *code)
{
    CUresult result = ingot_cuda.ModuleLoadData(module, code->cubin);
    int version = 0;

    if (result != CUDA_SUCCESS && result != CUDA_ERROR_OUT_OF_MEMORY && code->ptx)
        result = ingot_cuda.ModuleLoadData(module, code->ptx);
    if (!is_refusal_of_code(result))
        return ingot_cuda_status(result, "cuModuleLoadData");
    ingot_cuda.DriverGetVersion(&version);
    return FAIL(INGOT_DEVICE_ERROR,
                "the NVIDIA driver, which supports CUDA %d.%d, cannot load kernel %s (error %u); "
                "update the driver (code from NVRTC 13 needs 580 or later), or build again with "
                "INGOT_NVRTC set to an NVRTC that is no later than the driver",
                version / 1000, version % 1000 / 10, name, result);
}

/* Every kernel asks for the same split of L1 and shared memory, the one with most shared: blocks of
 * two kernels can share a multiprocessor, as overlap needs, only while the split stays put. */
ingot_status ingot_kernel_load(GpuKernel *k, const char *name, const ingot_code *code)
{
    CUmodule module;

    TRY(load_module(&module, name, code));
    k->module = module;
    k->code = code;
    if (code->map_count > MAX_TENSOR_MAPS)
        return FAIL(INGOT_BAD_ARGUMENT, "kernel %s has too many tensor maps", name);
    TRY(CUDA(ModuleGetFunction, &k->function, module, code->symbol ? code->symbol : name));
    TRY(CUDA(FuncSetAttribute, k->function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
             CU_SHAREDMEM_CARVEOUT_MAX_SHARED));
    if (code->shared_bytes)
        TRY(CUDA(FuncSetAttribute, k->function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                 (int)code->shared_bytes));
    if (cluster_blocks(code) > PORTABLE_CLUSTER_BLOCKS)
        TRY(CUDA(FuncSetAttribute, k->function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
                 1));
    return INGOT_OK;
}

void ingot_kernel_unload(GpuKernel *k)
{
    if (k->module)
        ingot_cuda.ModuleUnload(k->module);
    ingot_gpu_free(k->workspace);
    *k = (GpuKernel){0};
}

static CUtensorMapDataType map_type(const ingot_tensor_map *t)
{
    switch (t->dtype) {
    case INGOT_F16:
        return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    case INGOT_BF16:
        return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    case INGOT_F32:
        return t->tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    case INGOT_F64:
        return CU_TENSOR_MAP_DATA_TYPE_FLOAT64;
    default:
        break;
    }
    switch (ingot_dtype_bytes(t->dtype)) {
    case 1:
        return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case 2:
        return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case 4:
        return CU_TENSOR_MAP_DATA_TYPE_UINT32;
    default:
        return CU_TENSOR_MAP_DATA_TYPE_UINT64;
    }
}

static CUtensorMapSwizzle map_swizzle(int bytes)
{
    return bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
           : bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
           : bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                         : CU_TENSOR_MAP_SWIZZLE_NONE;
}

/* From the first byte of the mapped tensor to its last. */
static uint64_t map_extent_bytes(const ingot_tensor_map *t)
{
    uint64_t bytes = t->dims[0] * ingot_dtype_bytes(t->dtype);

    for (int d = 1; d < t->rank; d++)
        bytes += (t->dims[d] - 1) * t->stride_bytes[d];
    return bytes;
}

static ingot_status encode_map(const GpuShared *g, const ingot_tensor_map *t, char *argument,
                               CUtensorMap *map)
{
    void *base = argument + t->offset_bytes;

    if (t->im2col)
        TRY(CUDA(TensorMapEncodeIm2col, map, map_type(t), t->rank, base, t->dims,
                 t->stride_bytes + 1, t->lower, t->upper, t->box[0], t->box[1], t->steps,
                 CU_TENSOR_MAP_INTERLEAVE_NONE, map_swizzle(t->swizzle_bytes),
                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    else
        TRY(CUDA(TensorMapEncodeTiled, map, map_type(t), t->rank, base, t->dims,
                 t->stride_bytes + 1, t->box, t->steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                 map_swizzle(t->swizzle_bytes), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    if (g->driver_version <= LAST_DRIVER_WITH_MAP_FAULT && map_extent_bytes(t) < SMALL_TENSOR_BYTES)
        map->opaque[1] &= ~(UINT64_C(1) << SMALL_TENSOR_BIT);
    return INGOT_OK;
}

static const GpuKernel *kernel_in_use(const ingot_model *m, const ingot_command *c)
{
    const Gpu *gpu = m->device;

    if (gpu->replacements && gpu->replacements[c->kernel].code)
        return &gpu->replacements[c->kernel];
    return &device_of(m, c->device)->kernels[c->kernel];
}

ingot_status ingot_launch_prepare(ingot_model *m, int schedule, int command, Launch *launch)
{
    const Gpu *gpu = m->device;
    const ingot_schedule *s = &m->program->schedules[schedule];
    const ingot_command *c = &s->commands[command];
    const ingot_kernel *kernel = &m->program->kernels[c->kernel];
    const GpuKernel *k = kernel_in_use(m, c);
    const ingot_code *code = k->code;
    int count = 0;

    for (; count < kernel->argument_count; count++)
        gpu->addresses[count] = argument_address(m, &s->arguments[c->arguments + count]);
    if (code->workspace_bytes)
        gpu->addresses[count++] = k->workspace ? k->workspace : buffer_address(m, c->workspace);
    if (kernel->faults)
        gpu->addresses[count++] = (char *)m->fault;
    for (int i = 0; i < count; i++)
        gpu->parameters[i] = &gpu->addresses[i];
    for (int i = 0; i < code->map_count; i++) {
        const ingot_tensor_map *t = &code->maps[i];

        TRY(encode_map(m->shared->device, t, gpu->addresses[t->argument], &launch->maps[i]));
        gpu->parameters[count++] = &launch->maps[i];
    }
    for (int i = 0; i < code->number_count; i++)
        gpu->parameters[count++] = (void *)&code->numbers[i];
    launch->node = (CUDA_KERNEL_NODE_PARAMS){.func = k->function,
                                             .gridDimX = code->grid[0],
                                             .gridDimY = code->grid[1],
                                             .gridDimZ = code->grid[2],
                                             .blockDimX = code->threads,
                                             .blockDimY = 1,
                                             .blockDimZ = 1,
                                             .sharedMemBytes = code->shared_bytes,
                                             .kernelParams = gpu->parameters};
    launch->clustered = cluster_blocks(code) > 1;
    launch->cluster = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION};
    launch->cluster.value.clusterDim.x = code->cluster[0];
    launch->cluster.value.clusterDim.y = code->cluster[1];
    launch->cluster.value.clusterDim.z = code->cluster[2];
    return INGOT_OK;
}

CUDA_MEMCPY3D ingot_copy_prepare(const ingot_model *m, int schedule, int command)
{
    const ingot_schedule *s = &m->program->schedules[schedule];
    const ingot_argument *x = &s->arguments[s->commands[command].arguments];

    return (CUDA_MEMCPY3D){.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                           .srcDevice = device_pointer(argument_address(m, &x[0])),
                           .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                           .dstDevice = device_pointer(argument_address(m, &x[1])),
                           .WidthInBytes = m->program->buffers[x[0].buffer].bytes,
                           .Height = 1,
                           .Depth = 1};
}

static ingot_status launch_on(ingot_model *m, int schedule, int command, CUstream stream)
{
    Launch launch;

    TRY(ingot_launch_prepare(m, schedule, command, &launch));

    const CUDA_KERNEL_NODE_PARAMS *n = &launch.node;
    const CUlaunchConfig config = {.gridDimX = n->gridDimX,
                                   .gridDimY = n->gridDimY,
                                   .gridDimZ = n->gridDimZ,
                                   .blockDimX = n->blockDimX,
                                   .blockDimY = 1,
                                   .blockDimZ = 1,
                                   .sharedMemBytes = n->sharedMemBytes,
                                   .hStream = stream,
                                   .attrs = &launch.cluster,
                                   .numAttrs = launch.clustered};

    return CUDA(LaunchKernelEx, &config, n->func, n->kernelParams, NULL);
}

static ingot_status launch_in_lane(ingot_model *m, int schedule, int command, const Lane *lane)
{
    const Gpu *gpu = m->device;

    TRY(CUDA(StreamWaitEvent, lane->stream, gpu->lanes[0].done, 0));
    TRY(launch_on(m, schedule, command, lane->stream));
    return CUDA(EventRecord, lane->done, lane->stream);
}

/* A kernel of another device branches off the call's stream, and joins it again. */
ingot_status ingot_launch_alone(ingot_model *m, int schedule, int command)
{
    const Gpu *gpu = m->device;
    const ingot_command *c = &m->program->schedules[schedule].commands[command];

    if (is_collective(c))
        return ingot_nccl_queue(m, schedule, command, gpu->stream);
    if (c->kind == INGOT_COPY) {
        const CUDA_MEMCPY3D copy = ingot_copy_prepare(m, schedule, command);

        return CUDA(MemcpyDtoDAsync_v2, copy.dstDevice, copy.srcDevice, copy.WidthInBytes,
                    gpu->stream);
    }
    if (c->device == 0)
        return launch_on(m, schedule, command, gpu->stream);
    TRY(CUDA(EventRecord, gpu->lanes[0].done, gpu->stream));
    TRY(ingot_gpu_push(device_of(m, c->device)));
    TRY(ingot_gpu_pop(launch_in_lane(m, schedule, command, &gpu->lanes[c->device])));
    return CUDA(StreamWaitEvent, gpu->stream, gpu->lanes[c->device].done, 0);
}
