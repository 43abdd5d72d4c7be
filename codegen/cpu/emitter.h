/* What the parts of the CPU emitter share. A kernel is a few generated functions, each named after
 * it, and a description that hands them to its family's template. */
#ifndef INGOT_CODEGEN_CPU_EMITTER_H
#define INGOT_CODEGEN_CPU_EMITTER_H

#include "codegen/print_dialect.h"
#include "target/cpu/families.h"

typedef struct {
    Arena *arena;
    Writer *writer;
    const Kernel *kernel;
    const Solution *solution;
    Writer *shared; /* definitions that come before all kernels */
    Table defined;  /* their names */
} Emitter;

/* The signature of a generated function, after the `const Call *call` that each takes first. */
typedef struct {
    const char *result, *parameters, *arguments; /* the last two start with a comma, or are empty */
} Signature;

/* Opens the function KERNEL_role, with the kernel's arguments in scope, and returns a printer for
 * its body. */
Printer cpu_open(Emitter *e, const char *role, Signature signature, int lanes);
void cpu_close(Emitter *e, const char *role, Signature signature);

/* A counted loop, whose end makes the printer forget what was computed within it. */
int cpu_loop(Printer *p, const char *variable, const char *first, const char *end);
void cpu_loop_end(Printer *p, int mark);

const char *cpu_number(const Emitter *e, int64_t value);

/* Adds a shared definition, unless `name` has one already. Returns the name. */
const char *cpu_define(Emitter *e, const char *name, const char *definition);
const char *cpu_zeros(Emitter *e, DType t, int64_t count); /* the name of such an array */

/* The kernel's description: opened, filled with members, and closed with the solution's parameters
 * and the function KERNEL_run, which calls the template. */
void cpu_describe(Emitter *e, const char *type);
void cpu_member(Emitter *e, const char *name, int64_t value);
void cpu_member_function(Emitter *e, const char *role);
void cpu_describe_end(Emitter *e);

/* `value`, of the type in which a kernel holds a `t`, as it is stored. */
const char *cpu_stored(const Emitter *e, DType t, const char *value);

/* dialect.c */
extern const Dialect cpu_dialect;
bool cpu_makes_bytes(const Expr *x); /* whether it turns an f32 into a byte */

/* body.c: computes the body's stages for the row in scope. */
void cpu_emit_stages(Emitter *e, Printer *p, const Body *body);

/* stretch.c: the parts of a row kernel before its units, at the start of each, and at the start of
 * each chunk. The last makes the printer know the loads. */
void cpu_declare_stretches(Emitter *e, StretchList all);
void cpu_start_stretches(Emitter *e, Printer *p, StretchList all);
void cpu_load_stretches(Emitter *e, Printer *p, StretchList all);
const char *cpu_row_in_turn(Emitter *e, StretchList all, const char *turn);

/* Asks for the memory that lies `bytes` after a chunk, if its lanes are adjacent. */
void cpu_emit_prefetch(Emitter *e, Printer *p, int arg, const Expr *index, const char *bytes);

/* Defines KERNEL_role as a Fetch (see kernel.h) of the operand, or of the product's prologue.
 */
void cpu_emit_fetch(Emitter *e, const char *role, const Operand *x, int64_t run);
void cpu_emit_cut_fetch(Emitter *e, const char *role, const Operand *x, int64_t run);
void cpu_emit_prologue(Emitter *e, const char *role);

/* Defines `int64_t KERNEL_role(call, batch)`. */
void cpu_emit_batch_value(Emitter *e, const char *role, const Expr *x);

/* Each defines KERNEL_run(call). */
void cpu_emit_rows(Emitter *e);
void cpu_emit_scan(Emitter *e);
void cpu_emit_sort(Emitter *e);
void cpu_emit_product(Emitter *e);
void cpu_emit_attention(Emitter *e);
void cpu_emit_loop(Emitter *e);

#endif
