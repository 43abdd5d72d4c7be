/* Greedy packing: each piece in turn takes the lowest gap among its placed neighbours. */
#include "base/checked.h"
#include "plan/puzzle.h"

#include <stdlib.h>

enum { UNPLACED = -1 };

typedef struct {
    double major, minor;
    int piece;
} Key;

static int by_falling_key(const void *left, const void *right)
{
    const Key *x = left, *y = right;

    if (x->major != y->major)
        return x->major < y->major ? 1 : -1;
    if (x->minor != y->minor)
        return x->minor < y->minor ? 1 : -1;
    return x->piece - y->piece;
}

int *puzzle_rank(Arena *a, const Puzzle *p, Ranking ranking)
{
    Key *keys = arena_array(a, Key, p->count);
    int *order = arena_array(a, int, p->count);

    for (int i = 0; i < p->count; i++) {
        const double size = (double)p->pieces[i].size;
        const double length = p->pieces[i].end - p->pieces[i].first;
        const Key choices[] = {
            [BY_SIZE] = {size, length, i},
            [BY_AREA] = {size * length, length, i},
            [BY_LENGTH] = {length, size, i},
        };

        keys[i] = choices[ranking];
    }
    qsort(keys, (size_t)p->count, sizeof(Key), by_falling_key);
    for (int i = 0; i < p->count; i++)
        order[i] = keys[i].piece;
    return order;
}

typedef struct {
    int64_t start, end;
} Extent;

static int by_start(const void *left, const void *right)
{
    const Extent *x = left, *y = right;

    return (x->start > y->start) - (x->start < y->start);
}

static int64_t lowest_gap(const Puzzle *p, int piece, const int64_t *offsets, Extent *taken)
{
    int64_t offset = 0;
    size_t count = 0;

    for (int i = p->neighbours.starts[piece]; i < p->neighbours.starts[piece + 1]; i++) {
        const int other = p->neighbours.items[i];

        if (offsets[other] != UNPLACED)
            taken[count++] = (Extent){offsets[other], offsets[other] + p->pieces[other].size};
    }
    qsort(taken, count, sizeof(Extent), by_start);
    for (size_t i = 0; i < count && taken[i].start - offset < p->pieces[piece].size; i++)
        offset = max64(offset, taken[i].end);
    return offset;
}

void solve_greedily(Puzzle *p, int64_t goal)
{
    Arena *a = arena_create();
    int64_t *offsets = arena_array(a, int64_t, p->count);
    Extent *taken = arena_array(a, Extent, p->count);

    for (Ranking ranking = 0; ranking < RANKING_COUNT && p->height > goal; ranking++) {
        const int *order = puzzle_rank(a, p, ranking);

        for (int i = 0; i < p->count; i++)
            offsets[i] = UNPLACED;
        for (int i = 0; i < p->count; i++)
            offsets[order[i]] = lowest_gap(p, order[i], offsets, taken);
        puzzle_offer(p, offsets);
    }
    arena_free(a);
}
