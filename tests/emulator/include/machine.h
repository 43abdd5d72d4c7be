// What the emulated GPU does for a kernel. Kernels are compiled without system headers, for speed.
#pragma once

#include "storage.cuh"

struct uint3 {
    unsigned x, y, z;
};

// Those of the thread that is running.
extern uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace machine
{

// What a compiled module exports for each kernel, under its name with "_entry" added.
struct Entry {
    void (*call)(void **arguments);
    int argument_count;
    const int *argument_bytes;
    int max_threads;
    int capability;
};

enum class Half { f16, bf16, tf32 }; // the last only as an operand of tensor cores

float widen(Half type, uint16_t bits);
uint16_t narrow(Half type, double x);

// Threads.
void grid_wait();
int barrier(int id, int threads, bool wait, bool vote); // all threads if 0; counts the votes
void cluster_arrive();
void cluster_wait();

// Warps.
uint64_t shuffle(uint32_t mask, uint64_t x, int lane);
uint32_t ballot(uint32_t mask, bool vote);
void ldmatrix(uint32_t *r, int count, bool transposed, uint32_t row);
uint32_t movmatrix(uint32_t x);
void mma(Half type, float *d, const uint32_t *a, uint32_t b0, uint32_t b1);

enum class Code { none, s8, u8, e4m3 };

struct Wgmma {
    Half type;
    Code a_code, b_code; // if set, in place of the type
    int n;
    bool transposed_b, accumulate, a_in_registers;
    uint64_t a, b;
    uint32_t a_registers[4];
    void *d;
};

void wgmma_fence();
void wgmma(const Wgmma &product);
void wgmma_commit();
void wgmma_wait(int pending);

// Memory.
char *shared_memory();
uint32_t shared_address(const void *pointer);
uint32_t cluster_address(uint32_t address, int rank);
void *cluster_pointer(uint32_t remote, int bytes);
void check_weights(const void *from, int bytes);
void proxy_fence();

// Barriers in memory, and asynchronous copies.
void mbarrier_init(uint32_t barrier, int arrivals);
void mbarrier_arrive(uint32_t barrier, int expected_bytes);
void mbarrier_wait(uint32_t barrier, int parity);
void cp_async(uint32_t to, const void *from, int bytes, bool valid);
void cp_async_arrive(uint32_t barrier);
void cp_async_commit();
void cp_async_wait(int pending);
void store_async(uint32_t remote, const void *value, int bytes, uint32_t barrier);
void bulk_load(uint32_t to, const void *from, int bytes, uint32_t barrier);
void bulk_store(void *to, uint32_t from, int bytes);
void bulk_prefetch(const void *from, int bytes);
void bulk_commit();
void bulk_wait(int pending);

struct Box {
    const void *map;
    int rank, start[5];
    bool im2col;
    int displacement[3];
};

void tma_load(uint32_t to, const Box &box, uint32_t barrier, uint32_t blocks); // 0: this one
void tma_store(const Box &box, uint32_t from);
void tma_prefetch(const Box &box);

} // namespace machine
