/* The CPU machines, and the estimates that their families share. */
#include "target/cpu/families.h"

enum {
    CYCLES_PER_US = 3000,
    TASK_CYCLES = 4000, /* less work than this is done sooner than another thread hears of it */
    CACHE_LINE_BYTES = 64,
};

typedef struct {
    Machine machine;
    const char *flags;
    const char *features[8];
} Processor;

/* Without traps or errno, selects and square roots vectorise. Values wrap by unsigned arithmetic:
 * -fwrapv would hide from the vectoriser that indices do not. Peeling unrolls the two or four
 * vectors of a chunk; Clang does that unasked, and ignores the flag. */
#define FLAGS                                                                                      \
    "-O2 -ftree-vectorize -fopenmp-simd -ffp-contract=fast -fno-trapping-math -fno-math-errno "    \
    "-fpeel-loops -Wno-ignored-optimization-argument"

static const Processor avx512 = {
    {.name = "avx512", .kind = TARGET_CPU, .vector_floats = 16, .vector_registers = 32},
    FLAGS " -march=x86-64-v4 -mtune=skylake-avx512 -mprefer-vector-width=512",
    {"avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512cd"},
};

static const Processor avx2 = {
    {.name = "avx2", .kind = TARGET_CPU, .vector_floats = 8, .vector_registers = 16},
    FLAGS " -march=x86-64-v3 -mtune=skylake",
    {"avx2", "fma", "bmi2"},
};

/* The last two are the same C, which runs anywhere; they differ in the size of a tile. */
static const Processor neon = {
    {.name = "neon", .kind = TARGET_CPU, .vector_floats = 4, .vector_registers = 32},
    FLAGS,
    {NULL},
};

static const Processor portable = {
    {.name = "portable", .kind = TARGET_CPU, .vector_floats = 4, .vector_registers = 16},
    FLAGS,
    {NULL},
};

const Machine *const cpu_machines[] = {
    &avx512.machine, &avx2.machine, &neon.machine, &portable.machine, NULL,
};

const Family *const cpu_families[] = {
    &cpu_loop_family,     &cpu_rows_family,      &cpu_stretch_family,
    &cpu_scan_family,     &cpu_sort_family,      &cpu_gemm_family,
    &cpu_winograd_family, &cpu_depthwise_family, &cpu_gemv_family,
    &cpu_dot_family,      &cpu_bytes_family,     &cpu_attention_family,
    &cpu_decode_family,   &mpi_family,           NULL,
};

const Machine *cpu_native_machine(void)
{
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq"))
        return &avx512.machine;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        __builtin_cpu_supports("bmi2"))
        return &avx2.machine;
#elif defined(__aarch64__)
    return &neon.machine;
#endif
    return &portable.machine;
}

static const Processor *processor_of(const Machine *m)
{
    ASSERT(m->kind == TARGET_CPU);
    return (const Processor *)m;
}

const char *cpu_flags(const Machine *m)
{
    return processor_of(m)->flags;
}

const char *const *cpu_features(const Machine *m)
{
    return processor_of(m)->features;
}

/* A tile's sums take three quarters of the registers. */
int cpu_tile_columns(const Machine *m)
{
    return m->vector_floats * (m->vector_registers * 3 / 4 / CPU_TILE_ROWS);
}

/* Threads divide columns by panels, so one is no wider than a cache line of floats. */
int cpu_panel(const Machine *m)
{
    return (int)min64(cpu_tile_columns(m), CACHE_LINE_BYTES / CPU_FLOAT_BYTES);
}

Division cpu_division(int64_t units, double cycles)
{
    const double worthwhile = cycles / TASK_CYCLES;

    return (Division){units, max64(worthwhile < (double)units ? (int64_t)worthwhile : units, 1)};
}

double cpu_time_us(double cycles)
{
    return cycles / CYCLES_PER_US;
}

void cpu_divide(Arena *a, Solution *s, int64_t units, double cycles)
{
    solution_set(a, s, "units", units);
    s->tasks = cpu_division(units, cycles).tasks;
    s->cost_us = cpu_time_us(cycles);
}

void cpu_reserve(Solution *s, int64_t count, int64_t element_bytes)
{
    s->scratch_bytes += round_up(checked_mul(NULL, count, element_bytes), CACHE_LINE_BYTES);
}

double cpu_element_cycles(Arena *a, const Machine *m, const Kernel *k, int lanes)
{
    const ExprList all = kernel_expressions(a, k);
    double instructions = 1;
    double repeats = 1;

    for (int i = 0; i < all.count; i++) {
        const Expr *x = all.items[i];

        if (x->kind == EX_MAP)
            instructions += fns[x->fn].cost;
        else if (x->kind == EX_LOAD)
            instructions += 2;
        else if (x->kind == EX_VAR && x->var >= VAR_LOOP)
            repeats *= (double)(x->high + 1);
    }
    return instructions * repeats / (double)min64(lanes, m->vector_floats);
}

double cpu_product_cycles(const Machine *m, double terms)
{
    return terms / (2 * m->vector_floats);
}

int64_t cpu_row_run(const Kernel *k, const Operand *x, DType dtype)
{
    int64_t stride = x->lanes;

    if (x->arg == NO_ARG || k->args.items[x->arg].dtype != dtype)
        return 0;
    if (x->valid && x->valid->vars & VAR_BIT(VAR_CHUNK))
        return 0;
    if (x->chunks > 1 && (!index_stride(x->index, VAR_CHUNK, &stride) || stride != x->lanes))
        return 0;
    return x->chunks * x->lanes;
}
