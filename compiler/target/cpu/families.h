/* What the CPU families share. Each divides a kernel into units (see kernels/cpu/kernel.h), and a
 * task is enough of them to be worth another thread's while. */
#ifndef INGOT_TARGET_CPU_FAMILIES_H
#define INGOT_TARGET_CPU_FAMILIES_H

#include "base/checked.h"
#include "target/cpu/cpu.h"

enum {
    CPU_TILE_ROWS = 6,
    CPU_TILE_LEAST_ROWS = 4,
    CPU_GEMV_ROWS = 4,
    CPU_POINTER_BYTES = 8, /* at most */
    CPU_FLOAT_BYTES = 4,
};

extern const Family cpu_rows_family, cpu_scan_family, cpu_sort_family, cpu_loop_family;
extern const Family cpu_gemm_family, cpu_winograd_family, cpu_gemv_family, cpu_dot_family;
extern const Family cpu_bytes_family, cpu_depthwise_family, cpu_stretch_family;
extern const Family cpu_attention_family, cpu_decode_family;

/* Of the widest register tile: a whole number of panels. */
int cpu_tile_columns(const Machine *m);

Division cpu_division(int64_t units, double cycles);
double cpu_time_us(double cycles);

/* Sets the tasks, the cost on one thread, and the parameter `units`. */
void cpu_divide(Arena *a, Solution *s, int64_t units, double cycles);

/* Adds an array to the solution's scratch, as the template's `take` does. */
void cpu_reserve(Solution *s, int64_t count, int64_t element_bytes);

/* The cycles that evaluating each of the kernel's expressions once takes, vectorised over `lanes`.
 */
double cpu_element_cycles(Arena *a, const Machine *m, const Kernel *k, int lanes);

/* The cycles that this many multiply-adds take at best. */
double cpu_product_cycles(const Machine *m, double terms);

/* The length of the operand's rows if they can be read where they lie, as `dtype`; else 0. */
int64_t cpu_row_run(const Kernel *k, const Operand *x, DType dtype);

/* Whether the product's `b` is a weight in a format that weights.h reads. */
bool cpu_reads_panels(const Kernel *k);

/* A load of floats whose index is some function of the row plus a multiple of `place`, which is the
 * same in every row and has at most half as many values as a row has elements. */
typedef struct {
    const Expr *load, *place;
} Stretch;

typedef List(Stretch) StretchList;

/* Those that cpu_stretch makes of a row kernel's loads. */
StretchList cpu_stretches(Arena *a, const Kernel *k);

/* An estimate for a loop's trips as kernels of their own. */
double cpu_unrolled_us(Arena *a, const Machine *m, const Recurrence *r);

/* How many of a product's batches lie side by side in the solution's grid: all, if they are the
 * groups of a convolution that share their addresses (see gemm.h); else 1. */
int64_t cpu_groups_abreast(const Kernel *k, const Solution *s);

/* The squares of outputs that cpu_winograd divides a convolution into. */
int64_t cpu_winograd_squares(const Im2col *conv);

#endif
