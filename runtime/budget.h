/* A limit on the graphs that a set of instances keep, with the least recently used first to go. */
#ifndef INGOT_RUNTIME_BUDGET_H
#define INGOT_RUNTIME_BUDGET_H

#include "ingot.h"

#pragma GCC visibility push(hidden)

/* A graph's place in the order of use. It holds no room while it is zeroed. */
typedef struct Tenant {
    struct Tenant *older, *newer;
    void (*evict)(struct Tenant *t);
} Tenant;

/* Each does nothing with a NULL budget. The lock covers all its tenants' graphs. */
void ingot_budget_retain(ingot_graph_budget *b);
void ingot_budget_lock(ingot_graph_budget *b);
void ingot_budget_unlock(ingot_graph_budget *b);

/* These two need the lock. The first makes `t` the newest tenant, evicting another for room. */
void ingot_budget_use(ingot_graph_budget *b, Tenant *t);
void ingot_budget_vacate(ingot_graph_budget *b, Tenant *t);

#pragma GCC visibility pop

#endif
