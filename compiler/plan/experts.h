/* The expert tier: which experts of a mixture stay in device memory, and which in the host's.
 *
 * A layer is the set of weights that one router picks among, and an expert is one index into all of
 * them. Layers are numbered in the order of the source. */
#ifndef INGOT_PLAN_EXPERTS_H
#define INGOT_PLAN_EXPERTS_H

#include "target/program.h"

typedef struct {
    ExpertLayerList layers;
    Table by_weight; /* from a checkpoint tensor's path to its layer's index */
} Experts;

/* Finds the layers of a graph as written. If there are any, it adds a last state, in which every
 * entry counts the uses of each expert, layer after layer. */
Experts experts_find(Graph *g);

/* The layer that the static node `n` is a weight of, if that has `count` experts; else -1. */
int experts_layer_of(const Experts *e, const Node *n, int64_t count);

/* Keeps the experts that fit in `budget_bytes`, in falling order of `uses`, then by layer and
 * index. Each routed weight becomes two buffers, and its kernels pick between them by a table; they
 * do the same arithmetic wherever an expert lies. A CPU program keeps all, and only counts. */
void experts_place(Program *p, const Experts *e, int64_t budget_bytes);

#endif
