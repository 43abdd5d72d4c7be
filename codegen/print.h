/* Prints expressions as statements, in the part of C that CUDA shares. The statements use
 * codegen/kernels/common/scalar.h, and these names, which the emitter must have in scope:
 *
 *   p0, p1, ...                the arguments, as pointers to print_storage_type
 *   batch, head, row, chunk    those of the variables that occur, of type int or int64_t
 *   acc                        the chunk's accumulators, in a product's epilogue
 *   stage0, stage1, ...        the stages made so far
 *   fault                      the fault words, if the kernel takes them
 *
 * Whatever does not depend on the lane is computed first; the rest goes in loops over `lane`. */
#ifndef INGOT_CODEGEN_PRINT_H
#define INGOT_CODEGEN_PRINT_H

#include "target/kernel.h"

/* Stands before an integer that need not be a constant; see cuda/share.c. */
enum { NUMBER_MARK = '`' };

typedef struct {
    Writer *writer;
    const Kernel *kernel;
    const struct Dialect *dialect; /* or NULL */
    int lanes;
    bool vector_access; /* move whole chunks with load_chunk and store_chunk where they are adjacent
                         */
    bool approximate;   /* the results are rounded to 16 bits, so cheaper functions will do */
    bool exponent;      /* and are exponents, whose absolute error is what counts */
    bool lanes_are_rows; /* so that each has stages, and stores `per_row`, of its own */
    bool marks;          /* integers get a NUMBER_MARK */
    const Store *staged; /* a whole-chunk store that goes to `context.staging` instead, or NULL */

    List(struct Named) known; /* what the open scopes have computed */
    Table words;              /* see print_in_words */
    int names;
} Printer;

const char *print_type(DType t);         /* of a value: "float", "int64_t" */
const char *print_storage_type(DType t); /* of an element in memory: "f16", "float" */
const char *print_constant(Arena *a, DType t, Scalar value);
const char *print_marked(Arena *a, int64_t value); /* with its mark, if an int holds it */
const char *print_combine(Arena *a, Fn combine, DType t, const char *left, const char *right);

/* Whether an `approximate` printer has a cheaper form of the operation at the top of `x`. */
bool print_has_approximation(const Expr *x, bool exponent);

/* Computes a value or index that does not depend on the lane, and returns its text. */
const char *print_uniform(Printer *p, const Expr *x);

/* array[lane] = x, for every lane. */
void print_into(Printer *p, const char *array, const Expr *x);

/* array[lane] = combine(array[lane], x), for every lane. */
void print_accumulate(Printer *p, const char *array, Fn combine, const Expr *x);

/* A store's value, without a last rounding that the store itself does. */
const Expr *print_stored_value(const Kernel *k, const Store *s);

/* Makes the body's stores and watches that are `per_row`, or those that are not. */
void print_stores(Printer *p, const Body *body, bool per_row);

/* The watches of a prologue, whose value is in `array`. */
void print_array_watches(Printer *p, const Body *body, const char *array);

/* Tells the printer that `x` is already held in `text`: an array over the lanes if `x` depends on
 * the lane, and in memory's type if `x` is a load. */
void print_assume(Printer *p, const Expr *x, const char *text);

/* On a GPU, has each lane take `load` out of the word of `width` elements that holds it. Its index
 * is `base`, which is a multiple of that, plus `offset`, which only the lane decides. */
void print_in_words(Printer *p, const Expr *load, const Expr *base, const Expr *offset, int width);

/* Computes `x` into such a place. A load that depends on the lane must be adjacent, or in words. */
void print_fetch(Printer *p, const Expr *x, const char *text);

/* What was computed since a mark is forgotten at its release, as when a C block ends. */
int print_mark(const Printer *p);
void print_release(Printer *p, int mark);

#endif
