/* What can be read off a product's epilogue, for the families that schedule it and for emitters. */
#ifndef INGOT_TARGET_EPILOGUE_H
#define INGOT_TARGET_EPILOGUE_H

#include "target/kernel.h"

/* A store of all the segment's results to rows of a 16-bit matrix; or NULL. */
const Store *epilogue_plain_store(const Kernel *k, const Segment *s);

/* The most stages that a segment has. */
int epilogue_strip_sums(const Product *p);

/* The f32 values that take a fold and depend on the row alone. A family computes them once for all
 * of a tile's columns. */
ExprList epilogue_row_values(Arena *a, const Product *p);

/* Of the most demanding segment. Loads are counted for eight columns of one row. */
typedef struct {
    int row_values;
    int weight_registers, input_registers;
    int weight_bytes;    /* an upper bound on the structure that holds the weights */
    bool weights_by_row; /* some differ from row to row */
    int instructions;    /* for one element */
} EpilogueNeeds;

EpilogueNeeds epilogue_needs(Arena *a, const Kernel *k);

#endif
