// The device behind tests/fake_driver. A module's image is a shared library that nvrtc.cpp made.
#include "state.h"

#include "tests/fake_driver/device.h"

#include <cstring>
#include <dlfcn.h>
#include <elf.h>
#include <string>
#include <sys/mman.h>
#include <unistd.h>

using namespace machine;

struct DeviceKernel {
    std::string name;
    int file; // stays open, or the loader would take the next image for this one
    void *library;
    const Entry *entry;
};

void *device_allocate(size_t bytes)
{
    return allocate(bytes);
}

void device_free(void *memory)
{
    release(memory);
}

DeviceKernel *device_load(const void *image, const char *name)
{
    Elf64_Ehdr header;
    if (std::strncmp(static_cast<const char *>(image), ELFMAG, SELFMAG) != 0)
        return nullptr;
    std::memcpy(&header, image, sizeof header);

    const ssize_t bytes = header.e_shoff + header.e_shnum * header.e_shentsize;
    auto *kernel = new DeviceKernel{name, memfd_create(name, MFD_CLOEXEC), nullptr, nullptr};
    if (write(kernel->file, image, bytes) != bytes)
        fail("cannot copy the image of %s", name);
    kernel->library = dlopen(("/proc/self/fd/" + std::to_string(kernel->file)).c_str(), RTLD_NOW);
    if (!kernel->library)
        fail("%s was not compiled for the emulator: %s", name, dlerror());
    kernel->entry =
        static_cast<const Entry *>(dlsym(kernel->library, (kernel->name + "_entry").c_str()));
    if (kernel->entry)
        return kernel;
    device_unload(kernel);
    return nullptr;
}

void device_unload(DeviceKernel *kernel)
{
    dlclose(kernel->library);
    close(kernel->file);
    delete kernel;
}

int device_parameter_sizes(const DeviceKernel *kernel, size_t sizes[DEVICE_MAX_PARAMETERS])
{
    std::copy_n(kernel->entry->argument_bytes, kernel->entry->argument_count, sizes);
    return kernel->entry->argument_count;
}

bool device_launch(DeviceKernel *kernel, const unsigned grid[3], const unsigned cluster[3],
                   unsigned threads, unsigned shared_bytes, void **parameters)
{
    if (int(threads) > kernel->entry->max_threads ||
        cluster[0] * cluster[1] * cluster[2] > MAX_CLUSTER)
        return false;
    run({kernel->name.c_str(),
         kernel->entry,
         {grid[0], grid[1], grid[2]},
         {threads, 1, 1},
         {cluster[0], cluster[1], cluster[2]},
         shared_bytes,
         parameters});
    return true;
}
