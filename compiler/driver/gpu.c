/* Asks the NVIDIA driver what this machine has, to choose the default target. */
#include "driver/driver.h"

#include <dlfcn.h>

enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 }; /* of CUdevice_attribute */

int driver_gpu_capability(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_LAZY);
    int device, major, minor;

    if (!library)
        return 0;

    int (*init)(unsigned) = (int (*)(unsigned))dlsym(library, "cuInit");
    int (*get)(int *, int) = (int (*)(int *, int))dlsym(library, "cuDeviceGet");
    int (*ask)(int *, int, int) = (int (*)(int *, int, int))dlsym(library, "cuDeviceGetAttribute");

    if (!init || !get || !ask || init(0) || get(&device, 0) ||
        ask(&major, CAPABILITY_MAJOR, device) || ask(&minor, CAPABILITY_MINOR, device))
        return 0;
    return 10 * major + minor;
}
