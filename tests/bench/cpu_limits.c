/* Prints what THREADS threads of this machine can do at best: GFLOP/s of f32 multiply-adds in
 * registers, and GB/s of reading memory. Build with -O2 -march=native -fopenmp. */
#include <omp.h>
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

enum { CHAINS = 12, STEPS = 1000000, TRIALS = 5, READ_BYTES = 1 << 30, HUGE_PAGE = 2 << 20 };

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

static float read_all(const Vector *data, size_t count)
{
    Vector even = {0};
    Vector odd = {0};

    for (size_t i = 0; i + 1 < count; i += 2) {
        __builtin_prefetch((const char *)(data + i) + 2048);
        even += data[i];
        odd += data[i + 1];
    }
    return (even + odd)[0];
}

/* The least time of several runs: of reading `data`, or of arithmetic if that is NULL. */
static double best_seconds(int threads, const Vector *data)
{
    const size_t share = READ_BYTES / sizeof(Vector) / threads;
    double best = 1e9;

    for (int trial = 0; trial < TRIALS; trial++) {
        const double start = omp_get_wtime();
        float total = 0;

#pragma omp parallel for num_threads(threads) reduction(+ : total)
        for (int i = 0; i < threads; i++)
            total += data ? read_all(data + i * share, share) : multiply_add();

        const double seconds = omp_get_wtime() - start;

        best = seconds < best && total >= 0 ? seconds : best;
    }
    return best;
}

int main(int argc, char **argv)
{
    const int threads = argc == 2 ? atoi(argv[1]) : 0;
    Vector *data = aligned_alloc(HUGE_PAGE, READ_BYTES + HUGE_PAGE);

    if (threads < 1 || !data) {
        fprintf(stderr, "usage: %s THREADS, with a GiB of memory free\n", argv[0]);
        free(data);
        return 2;
    }
    madvise(data, READ_BYTES, MADV_HUGEPAGE);
    memset(data, 0x3c, READ_BYTES);
    printf("%.1f %.1f\n",
           2e-9 * threads * STEPS * CHAINS * (VECTOR_BYTES / 4.0) / best_seconds(threads, NULL),
           1e-9 * READ_BYTES / best_seconds(threads, data));
    free(data);
    return 0;
}
