// The read floor: prints the microseconds that the GPU takes to read this many bytes once.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

constexpr int threads = 256, loads = 8, batches = 15, calls = 10;
constexpr size_t block_bytes = sizeof(uint4) * threads * loads;

// Bytes that vary, as weights do: constant ones draw less power.
__global__ void fill(uint4 *data)
{
    for (int i = 0; i < loads; i++) {
        const size_t at = (size_t(blockIdx.x) * loads + i) * threads + threadIdx.x;
        const unsigned hash = unsigned(at) * 2654435761u;

        data[at] = make_uint4(hash, hash * hash, hash ^ hash >> 15, ~hash * 2246822519u);
    }
}

__global__ void read_all(const uint4 *data, unsigned *sink)
{
    unsigned sum = 0;

#pragma unroll
    for (int i = 0; i < loads; i++) {
        uint4 v;

        asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                     : "l"(data + (size_t(blockIdx.x) * loads + i) * threads + threadIdx.x));
        sum ^= v.x ^ v.y ^ v.z ^ v.w;
    }
    if (sum == 1) // keeps the loads alive
        *sink = sum;
}

static void check(cudaError_t status)
{
    if (status != cudaSuccess) {
        fprintf(stderr, "floor: %s\n", cudaGetErrorString(status));
        exit(1);
    }
}

int main(int argc, char **argv)
{
    const size_t bytes = argc == 2 ? strtoull(argv[1], nullptr, 10) : 0;
    const unsigned blocks = unsigned((bytes + block_bytes - 1) / block_bytes);
    std::vector<float> times_ms(batches);
    cudaEvent_t start, end;
    uint4 *data;
    unsigned *sink;

    if (!blocks) {
        fputs("usage: floor BYTES\n", stderr);
        return 2;
    }
    check(cudaMalloc(&data, blocks * block_bytes));
    check(cudaMalloc(&sink, sizeof *sink));
    check(cudaEventCreate(&start));
    check(cudaEventCreate(&end));
    fill<<<blocks, threads>>>(data);
    for (float &time_ms : times_ms) {
        check(cudaEventRecord(start));
        for (int i = 0; i < calls; i++)
            read_all<<<blocks, threads>>>(data, sink);
        check(cudaEventRecord(end));
        check(cudaEventSynchronize(end));
        check(cudaEventElapsedTime(&time_ms, start, end));
    }
    check(cudaGetLastError());
    std::sort(times_ms.begin(), times_ms.end());
    printf("%.1f\n", times_ms[batches / 2] * 1000 / calls);
}
