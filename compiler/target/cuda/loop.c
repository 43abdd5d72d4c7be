/* The `loop` family: how many slices a team has, over how many blocks its products are divided, and
 * where their weights lie. See loop.cuh. */
#include "target/cuda/costs.h"
#include "target/cuda/families.h"
#include "target/cuda/residency.h"
#include "target/recurrence.h"

#include <math.h>

enum {
    PRODUCT_THREADS = 256, /* so that each can have all its registers */
    PRODUCT_WARPS = PRODUCT_THREADS / 32,
    MAX_THREADS = 512,
    PROCESSOR_THREADS = 1024,
    HELD_FRAGMENTS = 16, /* of eight registers each, in a thread */
    FRAGMENT_BYTES = TRIP_TILE * TRIP_STEP_BYTES,
    MAX_ABREAST = 4,
    BARRIER_BYTES = 128,
    PORTABLE_CLUSTER = 8,
    LARGEST_CLUSTER = 16, /* on an H100 */
    MAX_TEAM_ELEMENTS = 1 << 30,
};

typedef struct {
    Arena *arena;
    const Machine *machine;
    const struct loop_costs *fit;
    const Recurrence *recurrence;
    const double *instructions; /* for each phase of a trip */
    int products;
    int64_t most_elements, most_tiles; /* in a phase of one slice */
    int64_t period;
} Problem;

typedef struct {
    int64_t group, cluster;
    int64_t parts; /* `cluster` if its blocks divide every phase, else 1 */
    int threads;
    bool on_chip;
    int64_t fragments, shared_bytes; /* taken so far */
    double trip_cycles, loaded_bytes;
} Choice;

static int64_t tiles_of(const TripProduct *t)
{
    return t->matrices * t->n / TRIP_TILE;
}

/* A thread waits out each of its instructions, unless enough warps or rounds fill the gaps. */
static double phase_cycles(const Problem *q, const Choice *c, const LoopPhase *phase,
                           double instructions)
{
    const double lanes = phase->counter ? 32 : 1;
    const double items = (double)(c->group * phase->body.chunks) * lanes / (double)c->parts;
    const double each = instructions / lanes + (phase->counter ? q->fit->merge_instructions : 0);
    const double rounds = ceil(items / c->threads);
    const double waiting = q->fit->instruction_cycles * each * (1 + rounds) / 2;
    const double issuing = each * ceil(items / 32) / 4;

    return (q->fit->phase_cycles + fmax(waiting, issuing)) *
           (c->on_chip ? 1 : q->fit->off_chip_locals);
}

static double product_cycles(const Problem *q, const Choice *c, const TripProduct *t, int64_t held,
                             int64_t resident)
{
    const struct loop_costs *fit = q->fit;
    const bool halves = dtype_is_half(q->recurrence->dtype);
    const int64_t rows = c->group * t->m, height = halves ? 8 : min64(rows, 4);
    const int64_t steps = t->k * dtype_bytes(q->recurrence->dtype) / TRIP_STEP_BYTES;
    const double slots = (double)max64(ceil_div(tiles_of(t), c->cluster), PRODUCT_WARPS / 2);
    const double work = halves ? fit->mma_step_cycles : fit->fma_step_cycles * (double)height;
    const double pass =
        slots * ((double)held * work + (double)resident * fmax(work, fit->resident_step_cycles) +
                 (double)(steps - held - resident) * fit->streamed_step_cycles);
    const double received =
        (double)(t->matrices * rows) *
        (double)(c->parts > 1 ? steps * TRIP_STEP_BYTES : t->n * (int64_t)sizeof(float));

    return (fit->product_cycles + pass) * (double)ceil_div(rows, height) +
           (c->cluster > 1 ? fit->exchange_cycles + received / fit->exchanged_bytes_per_cycle : 0);
}

/* Products take registers, and then shared memory, in their order. */
static void place_weights(const Problem *q, Choice *c, const TripProduct *t, int number,
                          Solution *s)
{
    Arena *a = q->arena;
    const int64_t steps = t->k * dtype_bytes(q->recurrence->dtype) / TRIP_STEP_BYTES;
    const int64_t slots = ceil_div(tiles_of(t), c->cluster), turns = ceil_div(slots, PRODUCT_WARPS);
    const int64_t held =
        turns > MAX_ABREAST ? 0 : min64(steps, (HELD_FRAGMENTS - c->fragments) / turns);
    const int64_t room =
        q->machine->shared_bytes - c->shared_bytes - (q->products - number) * BARRIER_BYTES;
    const int64_t resident = min64(steps - held, room / (slots * FRAGMENT_BYTES));

    solution_set(a, s, arena_format(a, "held%d", number), held);
    solution_set(a, s, arena_format(a, "resident%d", number), resident);
    solution_set(a, s, arena_format(a, "offset%d", number), c->shared_bytes);
    c->fragments += held * turns;
    c->shared_bytes += BARRIER_BYTES + resident * slots * FRAGMENT_BYTES;
    c->loaded_bytes += (double)((held + resident) * slots * FRAGMENT_BYTES);
    c->trip_cycles += product_cycles(q, c, t, held, resident);
}

/* How many teams run at once. Large clusters leave some processors over. */
static int64_t resident_teams(const Problem *q, const Choice *c)
{
    const Machine *m = q->machine;
    const int64_t each = q->products ? 1
                                     : min64(m->processor_shared_bytes / (c->shared_bytes + 1024),
                                             PROCESSOR_THREADS / max64(c->threads, 128));
    const double usable = c->cluster > 2 ? q->fit->clustered_processors : 1;

    return max64((int64_t)(m->processors * usable) / c->cluster, 1) * max64(each, 1);
}

static double estimate(const Problem *q, const Choice *c, int64_t teams)
{
    const struct loop_costs *fit = q->fit;
    const double cycles = c->trip_cycles * (double)q->recurrence->bound +
                          c->loaded_bytes / FRAGMENT_BYTES * fit->streamed_step_cycles;
    const double waves = (double)ceil_div(teams, resident_teams(q, c));

    return fit->launch_us + waves * cycles / q->machine->costs->traffic.cycles_per_us *
                                (c->cluster > PORTABLE_CLUSTER ? fit->largest_cluster : 1);
}

static void add_solution(const Problem *q, int64_t group, int64_t cluster, SolutionList *list)
{
    Arena *a = q->arena;
    const Recurrence *r = q->recurrence;
    const PhaseList phases = r->parts[PART_TRIP];
    const int64_t parts = q->period % (TRIP_TILE * cluster) ? 1 : cluster;
    const int64_t local_bytes = recurrence_layout(a, r, group, parts).bytes;
    const int64_t teams = r->slices / r->span * ceil_div(r->span, group);
    Choice c = {.group = group,
                .cluster = cluster,
                .parts = parts,
                .threads = q->products
                               ? PRODUCT_THREADS
                               : (int)min64(round_up(group * q->most_elements, 32), MAX_THREADS),
                .on_chip = round_up(local_bytes, BARRIER_BYTES) + q->products * BARRIER_BYTES <=
                           q->machine->shared_bytes};

    if ((!c.on_chip && cluster * group > 1) ||
        (group > 1 && group * q->most_elements > MAX_TEAM_ELEMENTS))
        return;

    Solution *s = solution_add(a, list, &loop_family);
    solution_set(a, s, "group", group);
    solution_set(a, s, "cluster", cluster);
    solution_set(a, s, "parts", parts);
    solution_set(a, s, "on_chip", c.on_chip);
    c.shared_bytes = c.on_chip ? round_up(local_bytes, BARRIER_BYTES) : 0;
    for (int i = 0, products = 0; i < phases.count; i++) {
        if (phase_multiplies(&phases.items[i]))
            place_weights(q, &c, &phases.items[i].product, products++, s);
        else
            c.trip_cycles += phase_cycles(q, &c, &phases.items[i], q->instructions[i]);
    }
    c.trip_cycles += q->products ? 0 : q->fit->load_cycles;
    s->threads = c.threads;
    s->blocks_per_processor = q->products ? 1 : 0;
    s->grid[0] = teams * cluster;
    s->cluster[0] = (int)cluster;
    s->shared_bytes = (int)c.shared_bytes;
    s->workspace_bytes = c.on_chip ? 0 : teams * local_bytes;
    s->cost_us = estimate(q, &c, teams);
}

static Problem problem_of(Arena *a, const Machine *m, const Recurrence *r)
{
    const PhaseList phases = r->parts[PART_TRIP];
    double *instructions = arena_array(a, double, phases.count);
    Problem q = {a, m, &m->costs->loop, r, instructions, 0, 1, 1, recurrence_period(a, r)};

    for (int i = 0; i < phases.count; i++) {
        const LoopPhase *phase = &phases.items[i];

        instructions[i] = phase_instructions(a, phase);
        q.products += phase_multiplies(phase);
        q.most_tiles = max64(q.most_tiles, tiles_of(&phase->product));
        q.most_elements = max64(q.most_elements, phase->body.chunks * (phase->counter ? 32 : 1));
    }
    return q;
}

/* Powers of two, and what lies halfway between them. */
static int64_t next_group(int64_t group)
{
    return group + max64(group & (group - 1) ? group / 3 : group / 2, 1);
}

/* Every block of a cluster has a tile of some product, as the exchange needs. */
static void propose(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    const Recurrence *r = &k->recurrence;
    const Problem q = problem_of(a, m, r);
    const int64_t largest = !machine_has(m, FEATURE_CLUSTERS) ? 1
                            : machine_has(m, FEATURE_EXACT)   ? LARGEST_CLUSTER
                                                              : PORTABLE_CLUSTER;

    for (int64_t cluster = 1; cluster <= min64(largest, q.most_tiles); cluster *= 2) {
        for (int64_t group = 1; group < r->span; group = next_group(group))
            add_solution(&q, group, cluster, list);
        add_solution(&q, r->span, cluster, list);
    }
}

/* A kernel for each product and each reduction, whose maps ride along. */
double cuda_unrolled_us(Arena *a, const Machine *m, const Recurrence *r)
{
    const struct loop_costs *fit = &m->costs->loop;
    const PhaseList phases = r->parts[PART_TRIP];
    const double lanes_per_us = m->processors * 128 * m->costs->traffic.cycles_per_us;
    double trip_us = fit->unrolled_map_us;

    for (int i = 0; i < phases.count; i++) {
        const LoopPhase *phase = &phases.items[i];
        const TripProduct *t = &phase->product;
        const double terms = phase_terms(phase) * (double)r->slices;
        const double elements = (double)(phase_elements(phase) * r->slices);

        if (phase_multiplies(phase))
            trip_us +=
                fit->unrolled_product_us +
                fmax(terms / (double)(t->m * t->span) * dtype_bytes(r->dtype) / m->bytes_per_us,
                     terms / (dtype_is_half(r->dtype) ? m->flops_per_us / 4 : lanes_per_us / 2));
        else
            trip_us += (phase->counter ? fit->unrolled_map_us : 0) +
                       elements * phase_instructions(a, phase) / lanes_per_us;
    }
    return trip_us * (double)r->bound;
}

const Family loop_family = {"loop", "loop.cuh", TARGET_CUDA, KERNEL_LOOP, propose};
