/* Finds two blocks that meet in both time and space, in O(n log n).
 *
 * Blocks are visited as they start. A segment tree over the distinct offsets remembers, for each
 * range of bytes, the block that stays there longest; a newcomer collides if that one is alive. */
#include "plan/pack.h"

#include <stdlib.h>

typedef struct {
    const Block *covering; /* the last to end, of the blocks that cover the node's whole range */
    const Block *touching; /* of those, and those of the nodes below */
} Tenants;

typedef struct {
    const int64_t *edges; /* leaf i is the bytes [edges[i], edges[i + 1]) */
    Tenants *nodes;
} Tree;

static const Block *later(const Block *x, const Block *y)
{
    return !x || (y && y->upper > x->upper) ? y : x;
}

/* Adds `b` under a node that spans leaves [first, end). Returns the last to end of the earlier
 * blocks that share a byte with it there. */
static const Block *visit(const Tree *t, size_t node, size_t first, size_t end, const Block *b)
{
    Tenants *here = &t->nodes[node];
    const Block *found = here->touching;

    if (b->offset >= t->edges[end] || b->offset + b->size <= t->edges[first])
        return NULL;
    here->touching = later(here->touching, b);
    if (b->offset <= t->edges[first] && b->offset + b->size >= t->edges[end]) {
        here->covering = later(here->covering, b);
        return found;
    }

    const size_t middle = (first + end) / 2;

    found = later(visit(t, 2 * node, first, middle, b), visit(t, 2 * node + 1, middle, end, b));
    return later(found, here->covering);
}

static int by_value(const void *left, const void *right)
{
    const int64_t x = *(const int64_t *)left, y = *(const int64_t *)right;

    return (x > y) - (x < y);
}

static int by_lower(const void *left, const void *right)
{
    const Block *x = *(const Block *const *)left, *y = *(const Block *const *)right;

    return x->lower != y->lower ? by_value(&x->lower, &y->lower) : (x > y) - (x < y);
}

bool blocks_collide(const Block *blocks, int count, int pair[2])
{
    Arena *a = arena_create();
    const Block **sorted = arena_array(a, const Block *, count);
    int64_t *edges = arena_array(a, int64_t, 2 * (size_t)count);
    size_t solid = 0, edge_count = 0;
    bool collide = false;

    for (const Block *b = blocks; b < blocks + count; b++)
        if (b->size > 0 && b->lower < b->upper) {
            edges[2 * solid] = b->offset;
            edges[2 * solid + 1] = b->offset + b->size;
            sorted[solid++] = b;
        }
    qsort((void *)sorted, solid, sizeof(Block *), by_lower);
    qsort(edges, 2 * solid, sizeof(int64_t), by_value);
    for (size_t i = 0; i < 2 * solid; i++)
        if (!edge_count || edges[edge_count - 1] != edges[i])
            edges[edge_count++] = edges[i];

    const Tree tree = {edges, arena_array(a, Tenants, 4 * edge_count)};

    for (size_t i = 0; i < solid && !collide; i++) {
        const Block *other = visit(&tree, 1, 0, edge_count - 1, sorted[i]);

        if (other && other->upper > sorted[i]->lower) {
            pair[0] = (int)(other - blocks);
            pair[1] = (int)(sorted[i] - blocks);
            collide = true;
        }
    }
    arena_free(a);
    return collide;
}
