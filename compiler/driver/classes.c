/* Choosing size classes.
 *
 * A call pays for its class's room on the inner axes. On the outermost, kernels skip what is dead,
 * but one choice of tiles has to serve all the class's calls. So classes are added, from a ladder
 * of sizes, in the order of what they save over a sample of calls, for as long as that is worth
 * their kernels. Each is then told which calls it runs. */
#include "driver/classes.h"

#include "base/checked.h"
#include "base/hash.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { SAMPLES = 1024, ROUNDS = 3, REPAIRS = 64, SMALL_SIZE = 16 };

/* The least that a class must take off the mean of (time / ideal time)^2. The square keeps the
 * worst calls in view. */
static const double LEAST_GAIN = 0.002;

typedef struct {
    double step_us, flops_per_us, bytes_per_us;
    double wave;   /* the work of one wave of large tiles, over the entry's fixed cost */
    double misfit; /* the share of its time that a call loses to tiles that suit other sizes */
    int kernels;   /* about how many an entry's further classes may add */
    bool shares;   /* the classes' products share their code */
} Rates;

typedef struct {
    int64_t sizes[MAX_DIMS];
    double work_us; /* beyond the entry's fixed cost */
    double rank;    /* a call runs the class of the least rank that has room */
} Point;

typedef struct {
    Arena *arena;
    const Sizing *sizing;
    Rates rates;
    int dim_count;
    uint32_t ladder, outer; /* the dims that classes differ in; those that kernels skip along */
    double fixed_us;
    List(Work) work; /* with equal counts together */
    Point *calls;    /* a sample */
} Chooser;

typedef struct {
    Point class;
    const double *losses; /* for each sampled call */
} Candidate;

typedef struct {
    Candidate whole; /* the entry as written */
    List(Candidate) candidates;
    const Candidate *taken[MAX_CLASSES];
    int count;
} Choice;

static Rates rates_of(const Target *t, DType storage)
{
    const Machine *m = t->machines[0];

    if (t->kind == TARGET_CPU)
        return (Rates){
            .step_us = 1, .flops_per_us = 2e5, .bytes_per_us = 2e4, .wave = 0.5, .kernels = 44};
    return (Rates){.step_us = 1.3,
                   .flops_per_us = m->flops_per_us * (dtype_is_half(storage) ? 0.6 : 0.05),
                   .bytes_per_us = m->bytes_per_us,
                   .wave = 2,
                   .misfit = 0.12,
                   .shares = t->machine_count == 1 && machine_has(m, FEATURE_WGMMA) &&
                             dtype_is_half(storage),
                   .kernels = 154 / t->machine_count};
}

static double work_us(const Chooser *c, const Work *w, const int64_t *sizes)
{
    return fmax(0, (double)size_evaluate(w->count, sizes).i) *
           (w->flops / c->rates.flops_per_us + w->bytes / c->rates.bytes_per_us);
}

static double outer_size(const Chooser *c, const Point *p)
{
    double size = 1;

    for (int dim = 0; dim < c->dim_count; dim++)
        size *= c->outer >> dim & 1 ? (double)p->sizes[dim] : 1;
    return size;
}

static void estimate(const Chooser *c, Point *p)
{
    p->work_us = 0;
    for (int i = 0; i < c->work.count; i++)
        p->work_us += work_us(c, &c->work.items[i], p->sizes);
    p->rank = p->work_us / pow(outer_size(c, p), 0.6); /* outer room costs less than inner */
}

static void gather_work(Chooser *c)
{
    double total_us = 0, outer_us[MAX_DIMS] = {0};

    for (int i = 0; i < c->sizing->work.count; i++) {
        const Work *w = &c->sizing->work.items[i];
        const double us = work_us(c, w, c->sizing->bounds);
        int at = 0;

        while (at < c->work.count && c->work.items[at].count != w->count)
            at++;
        if (at == c->work.count)
            list_push(c->arena, &c->work, (Work){.count = w->count});
        c->work.items[at].flops += w->flops;
        c->work.items[at].bytes += w->bytes;
        c->fixed_us += w->flops ? c->rates.step_us : 0;
        total_us += us;
        for (int dim = 0; dim < c->dim_count; dim++)
            outer_us[dim] += w->outer_dims >> dim & 1 ? us : 0;
    }
    c->fixed_us += 4 * c->rates.step_us;
    for (int dim = 0; dim < c->dim_count; dim++)
        c->outer |= (uint32_t)(outer_us[dim] > total_us / 2) << dim;
}

/* Most calls have any size alike; the rest, any order of magnitude from a small size on. */
static Point sample(const Chooser *c, int number)
{
    Point p = {0};

    for (int dim = 0; dim < c->dim_count; dim++) {
        const double bound = (double)c->sizing->bounds[dim];
        const double u = (double)(hash_word((uint64_t)number, (uint64_t)dim) >> 11) * 0x1p-53;
        const double small = fmin(SMALL_SIZE, bound / 64);
        const double size = number % 4 ? bound * u : small * pow(bound / small, u);

        p.sizes[dim] = c->ladder >> dim & 1 ? max64(1, (int64_t)ceil(size)) : (int64_t)bound;
    }
    estimate(c, &p);
    return p;
}

static Point whole_entry(const Chooser *c)
{
    Point whole = {0};

    memcpy(whole.sizes, c->sizing->bounds, sizeof whole.sizes);
    estimate(c, &whole);
    whole.rank = INFINITY;
    return whole;
}

/* Four rungs for each doubling, but no closer than kernels' tiles can tell apart. */
static int64_t rung_above(int64_t size)
{
    int64_t step = 1;

    while (8 * step < size)
        step *= 2;
    step = max64(step, size > 64 ? 32 : size > 16 ? 16 : size > 4 ? 4 : size > 2 ? 2 : 1);
    return ceil_div(size, step) * step;
}

/* The dims of the first rule that these sizes break; 0 if they keep all. */
static uint32_t broken_dims(const Chooser *c, const int64_t *sizes)
{
    for (int i = 0; i < c->sizing->rules.count; i++)
        if (!size_evaluate(c->sizing->rules.items[i].holds, sizes).i)
            return c->sizing->rules.items[i].holds->dims;
    return 0;
}

/* The class that a call suggests: the next rungs, or what follows them and keeps the rules. */
static bool candidate_for(const Chooser *c, const Point *call, Point *class)
{
    uint32_t broken;

    for (int dim = 0; dim < c->dim_count; dim++)
        class->sizes[dim] = min64(rung_above(call->sizes[dim]), c->sizing->bounds[dim]);
    for (int repairs = 0; (broken = broken_dims(c, class->sizes)); repairs++) {
        if (repairs == REPAIRS)
            return false;
        for (int dim = 0; dim < c->dim_count; dim++)
            class->sizes[dim] += broken >> dim & 1 && class->sizes[dim] < c->sizing->bounds[dim];
    }
    estimate(c, class);
    return true;
}

/* Small kernels fill the machine badly, so time rises faster than work at first. The smallest all
 * take about one tile. */
static double time_us(const Chooser *c, double work_us)
{
    work_us += c->fixed_us / 16;
    return c->fixed_us + work_us + 1.5 * sqrt(c->fixed_us * work_us);
}

static bool has_room(const Chooser *c, const Point *class, const Point *call)
{
    for (int dim = 0; dim < c->dim_count; dim++)
        if (call->sizes[dim] > class->sizes[dim])
            return false;
    return true;
}

/* Infinite if the class has no room for the call. */
static double loss_of(const Chooser *c, const Point *class, const Point *call)
{
    if (!has_room(c, class, call))
        return INFINITY;

    /* However many are skipped, one wave of the class's tiles remains. */
    const double share = outer_size(c, call) / outer_size(c, class);
    const double wave_us = fmin(0.8 * class->work_us, c->rates.wave * c->fixed_us);
    const double work_us = share * class->work_us + (1 - share) * wave_us;
    const double ratio = time_us(c, work_us) / time_us(c, call->work_us) *
                         (1 + c->rates.misfit * fmin(1, 2.5 * (1 - share)));

    return ratio * ratio;
}

static int cheapest_first(const void *left, const void *right)
{
    const Point *a = left, *b = right;

    return a->rank != b->rank ? (a->rank > b->rank) - (a->rank < b->rank)
                              : memcmp(a->sizes, b->sizes, sizeof a->sizes);
}

static const double *losses_of(const Chooser *c, const Point *class, const Point *calls)
{
    double *losses = arena_array(c->arena, double, SAMPLES);

    for (int i = 0; i < SAMPLES; i++)
        losses[i] = loss_of(c, class, &calls[i]);
    return losses;
}

/* Whether a call would run `other` rather than the class that it has. */
static bool takes_over(const Candidate *other, const Candidate *present, int call)
{
    return isfinite(other->losses[call]) && other->class.rank < present->class.rank;
}

/* The class that each call runs, if one is left out; -1 leaves out none. */
static void assign_calls(const Choice *choice, int left_out, const Candidate **runs)
{
    for (int i = 0; i < SAMPLES; i++) {
        runs[i] = &choice->whole;
        for (int t = 0; t < choice->count; t++)
            if (t != left_out && takes_over(choice->taken[t], runs[i], i))
                runs[i] = choice->taken[t];
    }
}

static double gain_of(const Candidate *other, const Candidate *const *runs)
{
    double gain = 0;

    for (int i = 0; i < SAMPLES; i++)
        gain += takes_over(other, runs[i], i) ? runs[i]->losses[i] - other->losses[i] : 0;
    return gain / SAMPLES;
}

/* The candidate that gains most in place of a class, or beside them all; NULL if none gains enough.
 */
static const Candidate *best_candidate(const Choice *choice, int replaced, double least_gain)
{
    const Candidate *best = NULL, *runs[SAMPLES];

    assign_calls(choice, replaced, runs);
    for (int i = 0; i < choice->candidates.count; i++) {
        const double gain = gain_of(&choice->candidates.items[i], runs);

        if (gain > least_gain) {
            least_gain = gain;
            best = &choice->candidates.items[i];
        }
    }
    return best;
}

/* Fills `chosen` with up to `most` further classes, and counts them. The first ones are taken
 * without knowing of the later, so each is then chosen again. */
static int choose(const Chooser *c, Point *chosen, int most, double least_gain)
{
    Point *calls = c->calls, whole = whole_entry(c);
    Choice choice = {0};
    Table seen = {0};

    choice.whole = (Candidate){whole, losses_of(c, &whole, calls)};
    for (int i = 0; i < SAMPLES; i++) {
        Point class = {0};

        if (!candidate_for(c, &calls[i], &class) ||
            table_get(&seen, class.sizes, sizeof class.sizes))
            continue;
        *table_slot(c->arena, &seen, class.sizes, sizeof class.sizes) = calls;
        list_push(c->arena, &choice.candidates, (Candidate){class, losses_of(c, &class, calls)});
    }
    while (choice.count < most &&
           (choice.taken[choice.count] = best_candidate(&choice, -1, least_gain)))
        choice.count++;
    for (int i = 0; i < ROUNDS * choice.count; i++) {
        const Candidate *better = best_candidate(&choice, i % choice.count, 0);

        choice.taken[i % choice.count] = better ? better : choice.taken[i % choice.count];
    }
    for (int i = 0; i < choice.count; i++)
        chosen[i] = choice.taken[i]->class;
    return choice.count;
}

/* Like `choose`, for an entry that asks for its classes: the first ones that differ, and keep the
 * rules. */
static int grant(const Chooser *c, Point *chosen, int most)
{
    Table seen = {0};
    int count = 0;

    *table_slot(c->arena, &seen, c->sizing->bounds, sizeof c->sizing->bounds) = chosen;
    for (int i = 0; i < c->sizing->asked.count && count < most; i++) {
        const AskedClass asked = c->sizing->asked.items[i];
        Point class = {0};

        memcpy(class.sizes, c->sizing->bounds, sizeof class.sizes);
        for (int dim = 0; dim < c->dim_count; dim++)
            if ((asked.dims & c->ladder) >> dim & 1)
                class.sizes[dim] = min64(class.sizes[dim], asked.bound);
        if (broken_dims(c, class.sizes) || table_get(&seen, class.sizes, sizeof class.sizes))
            continue;
        *table_slot(c->arena, &seen, class.sizes, sizeof class.sizes) = chosen;
        estimate(c, &class);
        chosen[count++] = class;
    }
    return count;
}

static int least_work_first(const void *left, const void *right)
{
    const Point *a = left, *b = right;

    return a->work_us != b->work_us ? (a->work_us > b->work_us) - (a->work_us < b->work_us)
                                    : memcmp(a->sizes, b->sizes, sizeof a->sizes);
}

/* Evenly spaced among the sampled calls that a class runs. `classes` are in the order in which
 * calls try them. */
static const UsualCalls *usual_calls(const Chooser *c, const Point *classes, int class)
{
    UsualCalls *usual = arena_new(c->arena, UsualCalls);
    Point *own = arena_array(c->arena, Point, SAMPLES + 1);
    int count = 0;

    own[count++] = classes[class];
    for (int i = 0; i < SAMPLES; i++) {
        int runs = 0;

        while (!has_room(c, &classes[runs], &c->calls[i]))
            runs++;
        if (runs == class)
            own[count++] = c->calls[i];
    }
    qsort(own, (size_t)count, sizeof *own, least_work_first);
    for (int i = 0; i < USUAL_CALLS; i++)
        memcpy(usual->sizes[i], own[(2 * i + 1) * count / (2 * USUAL_CALLS)].sizes,
               sizeof own->sizes);
    return usual;
}

/* About what a class adds to a build, in kernels compiled: its heavy operations that differ in
 * shape, and a few maps. Shared code leaves a part of that, beside the planning of each node. */
static double class_price(const Chooser *c, const Graph *g, int entry)
{
    enum { MAPS = 5, SHARERS = 10, NODES_PER_KERNEL = 1000 };
    Arena *a = c->arena;
    Table products = {0}, others = {0};
    double nodes = 0;

    for (int i = 0; i < g->nodes.count; i++) {
        const Node *n = g->nodes.items[i];

        nodes += n->entry == entry;
        if (n->entry == entry && (ops[n->op].multiplies || ops[n->op].has_family))
            *table_slot_name(a, n->op == OP_CONTRACT || n->op == OP_CONV ? &products : &others,
                             arena_format(a, "%s%s", shape_text(a, n->shape),
                                          shape_text(a, n->inputs[0]->shape))) = a;
    }

    const double shareable = (double)products.count + MAPS;
    return (double)others.count + (c->rates.shares && !c->sizing->asked.count
                                       ? shareable / SHARERS + nodes / NODES_PER_KERNEL + 1
                                       : shareable);
}

/* Of those that products read whole. */
static double weight_count(const Graph *g, int entry)
{
    double count = 0;

    for (int i = 0; i < g->nodes.count; i++) {
        const Node *n = g->nodes.items[i];

        if (n->entry == entry && (n->op == OP_CONTRACT || n->op == OP_CONV) &&
            n->inputs[1]->entry == STATIC)
            count += (double)node_count(n->inputs[1]);
    }
    return count;
}

/* A state is updated in place only by a class that has all its room. */
static uint32_t state_dims(const Graph *g)
{
    uint32_t dims = 0;

    for (int i = 0; i < g->states.count; i++)
        for (int axis = 0; g->states.items[i].sizes && axis < g->states.items[i].shape.rank; axis++)
            dims |= g->states.items[i].sizes[axis]->dims;
    return dims;
}

void classes_add(Arena *a, Evaluation *e, const Target *target, DType storage, int count)
{
    const Graph *g = lang_graph(e);

    for (int entry = 0, written = g->entries.count; entry < written; entry++) {
        const Sizing sizing = g->entries.items[entry].sizing;
        Chooser c = {.arena = a,
                     .sizing = &sizing,
                     .rates = rates_of(target, storage),
                     .dim_count = g->dims.count,
                     .ladder = sizing.dims & ~state_dims(g)};
        Point chosen[MAX_CLASSES + 1];

        if (!c.ladder)
            continue;
        gather_work(&c);
        c.fixed_us =
            fmax(c.fixed_us, weight_count(g, entry) * dtype_bytes(storage) / c.rates.bytes_per_us);
        c.calls = arena_array(a, Point, SAMPLES);
        for (int i = 0; i < SAMPLES; i++)
            c.calls[i] = sample(&c, i);

        const int most =
            count ? count - 1
                  : (int)fmin(MAX_CLASSES, fmax(2, c.rates.kernels / class_price(&c, g, entry)));
        const int found = sizing.asked.count ? grant(&c, chosen, most)
                                             : choose(&c, chosen, most, count ? 0 : LEAST_GAIN);

        /* Classes that were asked for were not chosen by rank, which may put one ahead of another
         * that it contains. */
        qsort(chosen, (size_t)found, sizeof *chosen,
              sizing.asked.count ? least_work_first : cheapest_first);
        chosen[found] = whole_entry(&c);
        for (int i = 0; i <= found; i++) {
            if (i < found)
                lang_add_class(e, entry, chosen[i].sizes);
            if (found && !sizing.asked.count)
                g->entries.items[i < found ? g->entries.count - 1 : entry].sizing.usual =
                    usual_calls(&c, chosen, i);
        }
    }
}
