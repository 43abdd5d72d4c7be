/* Where a target may spell the loops over the lanes in its own way, and the parts of the printer
 * that it needs for that. */
#ifndef INGOT_CODEGEN_PRINT_DIALECT_H
#define INGOT_CODEGEN_PRINT_DIALECT_H

#include "codegen/print.h"

typedef struct Dialect {
    /* The function of two or three operands that computes this map; NULL for the usual form. */
    const char *(*function)(const Expr *x);

    /* May compute `x`, or its operands, into arrays ahead of the loop that would compute it. */
    void (*hoist)(Printer *p, const Expr *x);

    /* Of a fold that depends on the lane. The first comes before the loop that sets its array to
     * the identity, and the second combines one step into that array. */
    void (*start_fold)(Printer *p, const Expr *fold, bool unrolled);
    void (*step_fold)(Printer *p, const char *array, const Expr *fold, bool unrolled);

    bool guards_whole_chunks; /* a store's guard that all lanes share stays out of their loop */
} Dialect;

/* Computes the parts of `x` that belong before a loop over the lanes. */
void print_hoist(Printer *p, const Expr *x);

/* Within that loop: the text of `x`; and that of a map, which gets no name. */
const char *print_in_lane(Printer *p, const Expr *x);
const char *print_map(Printer *p, const Expr *x);

const char *print_address(Printer *p, int arg, const Expr *index); /* of the first lane's element */
const char *print_new_name(Printer *p, const Expr *x);
bool print_knows(const Printer *p, const Expr *x);

/* Like print_assume, where all lanes in scope share the value. */
void print_assume_scalar(Printer *p, const Expr *x, const char *text);

#endif
