/* Prints what THREADS threads of this machine can do at best: GFLOP/s of f32 multiply-adds in
 * registers, or GB/s of reading memory. Build with -O2 -march=native -fopenmp. */
#include <omp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64 };
#elif defined(__AVX2__)
enum { VECTOR_BYTES = 32 };
#else
enum { VECTOR_BYTES = 16 };
#endif

enum { CHAINS = 12, STEPS = 1000000, ARITHMETIC_TRIALS = 25 };
enum { READ_BYTES = 1 << 30, HUGE_PAGE = 2 << 20, LINE = 64, AHEAD = 2048, MOST_STREAMS = 16 };

typedef float Vector __attribute__((vector_size(VECTOR_BYTES)));

static volatile float opaque = 0.5F;

static float multiply_add(void)
{
    const Vector factor = (Vector){0} + opaque;
    Vector sums[CHAINS];
    float total = 0;

    for (int i = 0; i < CHAINS; i++)
        sums[i] = factor * (float)i;
    for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 12
        for (int i = 0; i < CHAINS; i++)
            sums[i] = sums[i] * factor + factor;
    }
    for (int i = 0; i < CHAINS; i++)
        total += sums[i][0];
    return total;
}

static double best_gflops(int threads)
{
    double least = 1e9;

    for (int trial = 0; trial < ARITHMETIC_TRIALS; trial++) {
        const double start = omp_get_wtime();
        float total = 0;

#pragma omp parallel num_threads(threads) reduction(+ : total)
        total += multiply_add();

        const double seconds = omp_get_wtime() - start;

        least = seconds < least && total >= 0 ? seconds : least;
    }
    return 2e-9 * threads * STEPS * CHAINS * (VECTOR_BYTES / 4.0) / least;
}

/* Takes a line from each of `streams` adjacent arrays in turn. */
static float read_streams(const char *data, size_t stream_bytes, int streams, bool prefetch)
{
    Vector total = {0};

    for (size_t offset = 0; offset < stream_bytes; offset += LINE) {
        for (int s = 0; s < streams; s++) {
            const Vector *line = (const Vector *)(data + s * stream_bytes + offset);
            Vector sum = line[0];

            if (prefetch)
                __builtin_prefetch((const char *)line + AHEAD / streams);
            for (int i = 1; i < LINE / VECTOR_BYTES; i++)
                sum += line[i];
            total += sum;
        }
    }
    return total[0];
}

static double gigabytes_per_second(const char *data, int threads, int streams, bool prefetch)
{
    /* Streams that start at different places in a page do not compete for the caches' sets. */
    const size_t stream_bytes = READ_BYTES / threads / streams / 4096 * 4096 - 5 * LINE;
    const double start = omp_get_wtime();
    float total = 0;

#pragma omp parallel for num_threads(threads) reduction(+ : total)
    for (int i = 0; i < threads; i++)
        total += read_streams(data + i * streams * stream_bytes, stream_bytes, streams, prefetch);
    return total >= 0 ? 1e-9 * threads * streams * stream_bytes / (omp_get_wtime() - start) : 0;
}

/* Processors differ by up to twofold in which way of reading suits them, so all are tried. */
static double best_gigabytes(int threads)
{
    char *data = aligned_alloc(HUGE_PAGE, READ_BYTES);
    double best = 0;

    if (!data) {
        fputs("measuring the memory takes a GiB of it\n", stderr);
        exit(1);
    }
    madvise(data, READ_BYTES, MADV_HUGEPAGE);
    memset(data, 0x3c, READ_BYTES);
    for (int streams = 1; streams <= MOST_STREAMS; streams *= 2) {
        for (int prefetch = 0; prefetch <= 1; prefetch++) {
            const double rate = gigabytes_per_second(data, threads, streams, prefetch);

            best = rate > best ? rate : best;
        }
    }
    free(data);
    return best;
}

int main(int argc, char **argv)
{
    const int threads = argc == 3 ? atoi(argv[2]) : 0;

    if (threads > 0 && strcmp(argv[1], "arithmetic") == 0) {
        printf("%.1f\n", best_gflops(threads));
    } else if (threads > 0 && strcmp(argv[1], "memory") == 0) {
        printf("%.1f\n", best_gigabytes(threads));
    } else {
        fprintf(stderr, "usage: %s arithmetic|memory THREADS\n", argv[0]);
        return 2;
    }
    return 0;
}
