// Global and shared memory, and the checks on each access. Kernels are compiled with the calls of
// the address sanitizer, which end here.
#include "state.h"

#include <algorithm>
#include <cstring>
#include <sys/mman.h>

namespace machine
{

constexpr size_t GLOBAL_BYTES = size_t(1) << 38, GRANULE = 256, GAP = 1 << 16;
constexpr size_t SHARED_SLOT = 1 << 20;
constexpr uint32_t SHARED_FIRST = 1024; // the address of dynamic shared memory, as on a GPU

static char *reserve(size_t bytes, int protection)
{
    void *memory =
        mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        fail("cannot reserve %zu bytes of address space", bytes);
    return static_cast<char *>(memory);
}

static char *const global = reserve(GLOBAL_BYTES, PROT_NONE);
static char *const shared = reserve(MAX_CLUSTER * SHARED_SLOT, PROT_READ | PROT_WRITE);

// For each granule, whether a kernel has written it. One that has holds no weight.
static char *const written = reserve(GLOBAL_BYTES / GRANULE, PROT_READ | PROT_WRITE);

struct Allocation {
    const char *start, *end;
};

// In order of address. Addresses are never used twice.
static std::vector<Allocation> allocations;
static size_t global_used = GAP;

void *allocate(size_t bytes)
{
    char *start = global + global_used;
    if (bytes > GLOBAL_BYTES - global_used - GAP || mprotect(start, bytes, PROT_READ | PROT_WRITE))
        return nullptr;
    global_used += (bytes / GAP + 2) * GAP;
    std::memset(start, POISON, bytes);
    allocations.push_back({start, start + bytes});
    return start;
}

void release(void *pointer)
{
    const auto found = std::find_if(allocations.begin(), allocations.end(),
                                    [=](Allocation a) { return a.start == pointer; });
    if (found == allocations.end())
        fail("%p is freed but not allocated", pointer);
    mmap(pointer, found->end - found->start, PROT_NONE,
         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
    allocations.erase(found);
}

bool is_allocated(const void *pointer, size_t bytes)
{
    const char *at = static_cast<const char *>(pointer);
    for (const Allocation &a : allocations)
        if (at < a.end)
            return at >= a.start && bytes <= size_t(a.end - at);
    return false;
}

void check_global(const void *pointer, size_t bytes, size_t alignment, bool write)
{
    const char *verb = write ? "writes" : "reads";
    if (!is_allocated(pointer, bytes))
        fail("%s %zu bytes at %p, outside every allocation", verb, bytes, pointer);
    if (uintptr_t(pointer) & (alignment - 1))
        fail("%s %zu bytes at the misaligned address %p", verb, bytes, pointer);
    const size_t offset = static_cast<const char *>(pointer) - global;
    for (size_t i = offset / GRANULE; i <= (offset + bytes - 1) / GRANULE; i++) {
        if (!cluster.predecessor_done && (write || written[i]))
            fail("%s %p, which is no weight, before grid_wait()", verb, pointer);
        if (write)
            written[i] = true;
    }
}

void check_weights(const void *from, int bytes)
{
    check_global(from, bytes, bytes, false);
    if (written[(static_cast<const char *>(from) - global) / GRANULE])
        fail("reads %p, which is no weight, through the non-coherent path", from);
}

// ---- Shared memory. An address has its block's rank in the top byte. ----

void shared_reset(Block &block)
{
    block.shared = shared + block.rank * SHARED_SLOT + SHARED_FIRST;
    std::memset(block.shared, POISON, cluster.shared_bytes);
    block.writes.resize((cluster.shared_bytes + 15) / 16);
}

char *shared_memory()
{
    return self->block->shared;
}

uint32_t shared_address(const void *pointer)
{
    const size_t offset = static_cast<const char *>(pointer) - self->block->shared + SHARED_FIRST;
    if (offset >= SHARED_SLOT)
        fail("%p is not in this block's shared memory", pointer);
    return self->block->rank << 24 | offset;
}

uint32_t cluster_address(uint32_t address, int rank)
{
    return rank << 24 | (address & 0xffffff);
}

Block &block_at(uint32_t address)
{
    if (address >> 24 >= cluster.blocks.size())
        fail("the cluster has no block of rank %u", address >> 24);
    Block &block = cluster.blocks[address >> 24];
    if (&block != self->block && cluster.phase == 0)
        fail("touches block %d before a cluster barrier has shown that it is running", block.rank);
    if (!block.live)
        fail("touches block %d, which has ended", block.rank);
    return block;
}

char *shared_pointer(uint32_t address, size_t bytes, size_t alignment)
{
    const uint32_t offset = (address & 0xffffff) - SHARED_FIRST;
    if (offset + bytes > cluster.shared_bytes)
        fail("touches %zu bytes at offset %d of %zu bytes of shared memory", bytes, int(offset),
             cluster.shared_bytes);
    if (address & (alignment - 1))
        fail("touches %zu bytes at the misaligned offset %u of shared memory", bytes, offset);
    return block_at(address).shared + offset;
}

char *local_pointer(uint32_t address, size_t bytes, size_t alignment)
{
    if (int(address >> 24) != self->block->rank)
        fail("%#x is not an address in this block's shared memory", address);
    return shared_pointer(address, bytes, alignment);
}

void *cluster_pointer(uint32_t remote, int bytes)
{
    require_sm90("distributed shared memory");
    return shared_pointer(remote, bytes, bytes);
}

// `writer` is null for a copy, which needs no fence.
void note_write(Block &block, const char *at, size_t bytes, Thread *writer)
{
    for (size_t i = (at - block.shared) / 16; 16 * i < at - block.shared + bytes; i++)
        block.writes[i] = {writer, writer ? writer->proxy_fences : 0};
}

void proxy_fence()
{
    require_sm90("a proxy fence");
    self->proxy_fences++;
}

void check_fenced(const Block &block, const char *at, size_t bytes)
{
    for (size_t i = (at - block.shared) / 16; 16 * i < at - block.shared + bytes; i++) {
        const Write &w = block.writes[i];
        if (w.thread && w.thread->proxy_fences == w.proxy_fences)
            fail("thread %d wrote offset %zu of shared memory with no proxy_fence() after",
                 w.thread->index, 16 * i);
    }
}

static inline void check_access(const char *at, size_t bytes, bool write)
{
    const size_t offset = at - shared;
    if (size_t(at - global) < GLOBAL_BYTES) {
        check_global(at, bytes, 1, write);
    } else if (offset < MAX_CLUSTER * SHARED_SLOT) {
        const uint32_t address = cluster_address(offset % SHARED_SLOT, offset / SHARED_SLOT);
        shared_pointer(address, bytes, 1);
        if (write)
            note_write(cluster.blocks[address >> 24], at, bytes, self);
    }
}

#define ACCESS_HOOKS(suffix, bytes, ...)                                                           \
    extern "C" void __asan_load##suffix##_noabort(const char *at, ##__VA_ARGS__)                   \
    {                                                                                              \
        check_access(at, bytes, false);                                                            \
    }                                                                                              \
    extern "C" void __asan_store##suffix##_noabort(const char *at, ##__VA_ARGS__)                  \
    {                                                                                              \
        check_access(at, bytes, true);                                                             \
    }

ACCESS_HOOKS(1, 1)
ACCESS_HOOKS(2, 2)
ACCESS_HOOKS(4, 4)
ACCESS_HOOKS(8, 8)
ACCESS_HOOKS(16, 16)
ACCESS_HOOKS(N, bytes, size_t bytes)

extern "C" void __asan_handle_no_return() {}

} // namespace machine
