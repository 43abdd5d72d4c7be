/* Runs independent stretches of commands side by side, where that pays.
 *
 * A chain is hard to beat: each kernel loads its weights while the one before it finishes. A fork
 * breaks that overlap at both of its ends, so it is made only of kernels that leave most of the
 * machine idle, and only when it saves clearly more than it costs. */
#include "base/checked.h"
#include "plan/steps.h"

#include <math.h>

enum { LONGEST_SIDE = 16 };

static const double FORK_COST_US = 4;

typedef struct {
    Arena *arena;
    const Machine *machine;
    const Flow *flow;
    Lifetime *lifetimes;
    const int64_t *live_bytes;
    int64_t peak_bytes;
    struct Load *loads; /* of each command */
} Forker;

/* What some commands, run one after another, ask of the machine. */
typedef struct Load {
    double time_us, bytes;
    int64_t blocks; /* of the widest */
} Load;

static Load load_of(Arena *a, const Kernel *k)
{
    const Solution *s = k->solutions[0];

    return (Load){s->cost_us, kernel_bytes(a, k),
                  max64(s->grid[0], 1) * max64(s->grid[1], 1) * max64(s->grid[2], 1)};
}

static Load load_then(Load x, Load y)
{
    return (Load){x.time_us + y.time_us, x.bytes + y.bytes, max64(x.blocks, y.blocks)};
}

static double saving_us(const Machine *m, Load x, Load y)
{
    const double memory_us = (x.bytes + y.bytes) / m->bytes_per_us;

    if (x.blocks + y.blocks > m->processors)
        return 0;
    return x.time_us + y.time_us - fmax(fmax(x.time_us, y.time_us), memory_us) - FORK_COST_US;
}

static bool needs_any(const Flow *f, int command, int first, int end)
{
    const IdList needs = f->needs[command];

    for (int i = needs.count - 1; i >= 0 && needs.items[i] >= first; i--)
        if (needs.items[i] < end)
            return true;
    return false;
}

/* Whatever the first side uses must stay live until the second side ends. */
static bool fits(const Forker *k, Fork fork)
{
    int64_t freed[2 * LONGEST_SIDE] = {0}; /* by each command, among those buffers */
    int64_t held = 0;
    IdList counted = {0};

    for (int c = fork.first; c < fork.middle; c++)
        for (int i = 0; i < k->flow->uses[c].count; i++) {
            const int b = k->flow->uses[c].items[i];
            bool seen = k->lifetimes[b].last >= fork.end;

            for (int j = 0; j < counted.count; j++)
                seen |= counted.items[j] == b;
            if (seen)
                continue;
            list_push(k->arena, &counted, b);
            freed[k->lifetimes[b].last - fork.first] += k->flow->sizes[b];
        }
    for (int c = fork.first; c < fork.end; c++) {
        if (k->live_bytes[c] + held > k->peak_bytes)
            return false;
        held += freed[c - fork.first];
    }
    return true;
}

static void hold_buffers(const Forker *k, Fork fork)
{
    for (int c = fork.first; c < fork.middle; c++)
        for (int i = 0; i < k->flow->uses[c].count; i++) {
            Lifetime *life = &k->lifetimes[k->flow->uses[c].items[i]];

            life->last = (int)max64(life->last, fork.end - 1);
        }
}

/* The best fork that starts at `first`; it saves nothing if there is none. */
static Fork best_fork(const Forker *k, int first)
{
    const int count = k->flow->command_count;
    Fork best = {0};
    Load left = {0};

    for (int middle = first + 1; middle < count && middle - first <= LONGEST_SIDE; middle++) {
        Load right = {0};

        left = load_then(left, k->loads[middle - 1]);
        for (int last = middle; last < count && last - middle < LONGEST_SIDE; last++) {
            if (needs_any(k->flow, last, first, middle))
                break;
            right = load_then(right, k->loads[last]);

            const Fork fork = {first, middle, last + 1, saving_us(k->machine, left, right)};

            if (fork.saved_us > best.saved_us && fits(k, fork))
                best = fork;
        }
    }
    return best;
}

ForkList forks_find(Arena *a, const Machine *m, const Routine *r, const Flow *f,
                    Lifetime *lifetimes)
{
    const Forker k = {
        .arena = a,
        .machine = m,
        .flow = f,
        .lifetimes = lifetimes,
        .live_bytes = flow_live_bytes(a, f, lifetimes),
        .peak_bytes = flow_peak(a, f, NULL),
        .loads = arena_array(a, Load, f->command_count),
    };
    Table known = {0};
    ForkList forks = {0};

    for (int c = 0; c < f->command_count; c++) {
        const Kernel *kernel = r->commands.items[c]->kernel;
        void **slot = table_slot_id(a, &known, kernel->id);

        k.loads[c] = *slot ? *(const Load *)*slot : load_of(a, kernel);
        *slot = &k.loads[c];
    }
    for (int first = 0; first < f->command_count; first++) {
        const Fork fork = best_fork(&k, first);

        if (fork.saved_us > 0) {
            hold_buffers(&k, fork);
            list_push(a, &forks, fork);
            first = fork.end - 1;
        }
    }
    return forks;
}

/* Chains commands [first, end) after `heads`, and adds the last of them to `tails`. */
static void link_side(Arena *a, Routine *r, IdList heads, int first, int end, IdList *tails)
{
    for (int i = 0; i < heads.count; i++)
        list_push(a, &r->commands.items[first]->after, heads.items[i]);
    for (int c = first + 1; c < end; c++)
        list_push(a, &r->commands.items[c]->after, c - 1);
    list_push(a, tails, end - 1);
}

void forks_link(Arena *a, Routine *r, ForkList forks)
{
    IdList heads = {0};

    for (int c = 0; c < r->commands.count; c++)
        r->commands.items[c]->after.count = 0;
    for (int i = 0, done = 0; i <= forks.count; i++) {
        const int chain_end = i < forks.count ? forks.items[i].first : r->commands.count;

        if (done < chain_end) {
            IdList tail = {0};

            link_side(a, r, heads, done, chain_end, &tail);
            heads = tail;
        }
        if (i < forks.count) {
            const Fork fork = forks.items[i];
            IdList tails = {0};

            link_side(a, r, heads, fork.first, fork.middle, &tails);
            link_side(a, r, heads, fork.middle, fork.end, &tails);
            heads = tails;
            done = fork.end;
        }
    }
}
