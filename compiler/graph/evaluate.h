/* The reference evaluator: what every operator means.
 *
 * A value is an array of Scalar, one for each element, in row-major order. Floats are computed in
 * f64 and are rounded only by a cast; integers are exact. Results do not depend on the number of
 * threads. A root's value is its operand's. */
#ifndef INGOT_GRAPH_EVALUATE_H
#define INGOT_GRAPH_EVALUATE_H

#include "graph/graph.h"

typedef struct {
    /* Whether the caller supplies the value of `n`, which is then not computed. May be NULL.
     * Inputs, states and weights are always supplied. */
    bool (*supplies)(void *context, const Node *n);
    void (*load)(void *context, const Node *n, Scalar *value);
    void *context;

    const Node *fault; /* set to the first node that faults; evaluation goes on */
} Evaluator;

/* Computes the values of `nodes`, in `a`. Every other value is freed after its last use. */
void evaluate(Arena *a, Evaluator *e, Node *const *nodes, int count, Scalar **values);

/* The value, in its own type, of a static node that needs no checkpoint. A fault is bad input. */
Tensor evaluate_constant(Arena *a, Node *n);

/* One operator, on values that have the shapes of its operands. False if it faults. */
bool evaluate_node(const Node *n, const Scalar *const *operands, Scalar *result);

/* Whether `n` can fault, and what to tell the user when it does. */
bool node_can_fault(const Node *n);
const char *node_fault_message(Arena *a, const Node *n);

#endif
