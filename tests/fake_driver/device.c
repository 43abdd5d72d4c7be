/* A device with memory, whose kernels do nothing: enough to test the runtime's own conduct. */
#include "device.h"

#include <stdlib.h>

enum { ALIGNMENT = 256 };

struct DeviceKernel {
    char unused;
};

void *device_allocate(size_t bytes)
{
    return aligned_alloc(ALIGNMENT, (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT);
}

void device_free(void *memory)
{
    free(memory);
}

DeviceKernel *device_load(const void *image, const char *name)
{
    return image && name ? malloc(sizeof(DeviceKernel)) : NULL;
}

void device_unload(DeviceKernel *kernel)
{
    free(kernel);
}

int device_parameter_sizes(const DeviceKernel *kernel, size_t sizes[DEVICE_MAX_PARAMETERS])
{
    (void)kernel, (void)sizes;
    return 0;
}

bool device_launch(DeviceKernel *kernel, const unsigned grid[3], const unsigned cluster[3],
                   unsigned threads, unsigned shared_bytes, void **parameters)
{
    (void)kernel, (void)grid, (void)cluster, (void)threads, (void)shared_bytes, (void)parameters;
    return true;
}
