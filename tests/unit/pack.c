/* The packer and the collision check, against brute force on small random problems. */
#include "plan/pack.h"
#include "base/checked.h"

enum { MOST_BLOCKS = 8 };

static int64_t random_below(int64_t bound)
{
    static uint64_t state = 1;

    state = state * UINT64_C(6364136223846793005) + 1;
    return (int64_t)(state >> 33) % bound;
}

static bool meet(const Block *x, const Block *y)
{
    return max64(x->lower, y->lower) < min64(x->upper, y->upper) &&
           max64(x->offset, y->offset) < min64(x->offset + x->size, y->offset + y->size);
}

static bool any_meet(const Block *blocks, int count)
{
    for (int i = 0; i < count; i++)
        for (int j = 0; j < i; j++)
            if (meet(&blocks[i], &blocks[j]))
                return true;
    return false;
}

/* Whether any offsets at all put blocks [done, count) under `height`. */
static bool fit(Block *blocks, int done, int count, int64_t height)
{
    if (done == count)
        return true;
    for (Block *b = &blocks[done]; b->offset + b->size <= height; b->offset++)
        if (!any_meet(blocks, done + 1) && fit(blocks, done + 1, count, height))
            return true;
    blocks[done].offset = 0;
    return false;
}

static void collisions_are_found(void)
{
    for (int round = 0; round < 20000; round++) {
        const int count = (int)random_below(MOST_BLOCKS);
        Block blocks[MOST_BLOCKS];
        int pair[2];

        for (int i = 0; i < count; i++) {
            blocks[i].lower = random_below(8);
            blocks[i].upper = blocks[i].lower + random_below(5);
            blocks[i].size = random_below(6);
            blocks[i].offset = random_below(12);
        }

        const bool found = blocks_collide(blocks, count, pair);

        ASSERT(found == any_meet(blocks, count));
        ASSERT(!found || (pair[0] != pair[1] && meet(&blocks[pair[0]], &blocks[pair[1]])));
    }
}

/* Fills every moment to the brim, which is where the peak of live bytes can be out of reach. */
static int make_tight(Block *blocks, int64_t moments, int64_t load)
{
    int count = 0;

    for (int64_t time = 0; time < moments; time++) {
        int64_t room = load;

        for (int i = 0; i < count; i++)
            room -= blocks[i].upper > time ? blocks[i].size : 0;
        for (; room; room -= blocks[count++].size)
            blocks[count] = (Block){time, time + 1 + random_below(3),
                                    min64(room, 1 + random_below(load - 1)), 0};
    }
    return count;
}

static void search_is_exact(void)
{
    int above_bound = 0, beat_greedy = 0;

    for (int round = 0; round < 6000; round++) {
        const int64_t load = 4 + random_below(3);
        Block blocks[64];
        const int count = make_tight(blocks, 8, load);
        const Packing greedy = pack_blocks(blocks, count, (PackOptions){0});

        ASSERT(!any_meet(blocks, count));

        const Packing exact = pack_blocks(blocks, count, (PackOptions){.steps = 100000000});
        int64_t height = 0;

        ASSERT(!any_meet(blocks, count));
        for (int i = 0; i < count; i++) {
            height = max64(height, blocks[i].offset + blocks[i].size);
            blocks[i].offset = 0;
        }
        ASSERT(exact.lower_bound == load && exact.height == height);
        ASSERT(height == load || !fit(blocks, 0, count, height - 1));
        above_bound += height > load;
        beat_greedy += height < greedy.height;
    }
    ASSERT(above_bound > 0 && beat_greedy > 0);
}

int main(void)
{
    collisions_are_found();
    search_is_exact();
    return 0;
}
