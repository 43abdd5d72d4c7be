/* Graph budgets: see budget.h. */
#include "budget.h"

#include "model.h"

struct ingot_graph_budget {
    pthread_mutex_t lock;
    atomic_int references;
    int room;
    Tenant ring; /* its `newer` is the oldest tenant, and its `older` the newest */
};

ingot_status ingot_graph_budget_create(int graphs, ingot_graph_budget **budget)
{
    if (graphs < 1 || !budget)
        return FAIL(INGOT_BAD_ARGUMENT, "a budget needs one graph or more, and a place to go");

    ingot_graph_budget *b = *budget = NEW_ARRAY(ingot_graph_budget, 1);

    if (!b)
        return FAIL_NO_MEMORY();
    pthread_mutex_init(&b->lock, NULL);
    atomic_init(&b->references, 1);
    b->room = graphs;
    b->ring.older = b->ring.newer = &b->ring;
    return INGOT_OK;
}

void ingot_budget_retain(ingot_graph_budget *b)
{
    if (b)
        atomic_fetch_add(&b->references, 1);
}

void ingot_graph_budget_release(ingot_graph_budget *budget)
{
    if (budget && atomic_fetch_sub(&budget->references, 1) == 1) {
        pthread_mutex_destroy(&budget->lock);
        free(budget);
    }
}

void ingot_budget_lock(ingot_graph_budget *b)
{
    if (b)
        pthread_mutex_lock(&b->lock);
}

void ingot_budget_unlock(ingot_graph_budget *b)
{
    if (b)
        pthread_mutex_unlock(&b->lock);
}

void ingot_budget_vacate(ingot_graph_budget *b, Tenant *t)
{
    if (!b || !t->newer)
        return;
    t->older->newer = t->newer;
    t->newer->older = t->older;
    t->older = t->newer = NULL;
    b->room++;
}

void ingot_budget_use(ingot_graph_budget *b, Tenant *t)
{
    if (!b)
        return;
    ingot_budget_vacate(b, t);
    if (!b->room) {
        Tenant *oldest = b->ring.newer;

        ingot_budget_vacate(b, oldest);
        oldest->evict(oldest);
    }
    t->older = b->ring.older;
    t->newer = &b->ring;
    t->older->newer = t->newer->older = t;
    b->room--;
}
