/* Solutions for the kernels of size classes.
 *
 * Such a kernel is chosen for the calls that its class runs, rather than for its bound. Each class
 * has one like it, and those that get the same solution share their code. So they are chosen
 * together: a further solution has to save enough to be worth compiling. */
#include "base/hash.h"
#include "plan/steps.h"

#include <math.h>

/* What a piece of code must save, as a share of a call, in the mean over all classes. So a few
 * classes keep nearly their own choices, and many have about as much code as those. */
static const double WORTH = 0.0004;

typedef struct {
    Kernel *kernel;
    SolutionList candidates;
    double stake; /* the share of its class's time that a microsecond of it is, over the classes */
} Member;

/* One solution for all the members. */
typedef struct {
    const Solution **of; /* NULL where a member has no such solution */
    bool taken;
} Option;

typedef struct {
    List(Member) members;
    List(Option *) options;
} Kind;

/* Equal for products that differ only in their rows, and so for most that can share code. */
static uint64_t kind_key(const Kernel *k)
{
    const Product *p = &k->product;
    Arena *a = arena_create();
    const ExprList all = kernel_expressions(a, k);
    uint64_t key = hash_word(hash_word((uint64_t)p->n, (uint64_t)p->k), (uint64_t)k->args.count);

    for (int i = 0; i < p->im2col.spatial; i++)
        key = hash_word(hash_word(key, (uint64_t)p->im2col.axes[i].stride),
                        (uint64_t)p->im2col.axes[i].dilation);
    for (int i = 0; i < all.count; i++)
        if (all.items[i]->kind == EX_MAP && dtype_is_float(all.items[i]->dtype))
            key = hash_word(key, all.items[i]->fn);
    arena_free(a);
    return key;
}

/* Likewise for solutions. */
static uint64_t option_key(const Solution *s)
{
    uint64_t key = hash_text(0, s->family->name);

    for (const Parameter *p = s->parameters.items; p != list_end(s->parameters); p++)
        key = parameter_is_launched(p) ? key : hash_word(key, (uint64_t)p->value);
    return key;
}

/* The cheapest candidate whose family estimates usual calls; NULL if there is none. */
static const Solution *first_estimated(SolutionList candidates)
{
    for (int i = 0; i < candidates.count; i++)
        if (candidates.items[i]->usual_us)
            return candidates.items[i];
    return NULL;
}

/* Other families share no code. If one of them is the cheapest, it is an option for that member
 * alone, and is taken to gain as much from a small call as its nearest rival. */
static void gather_options(Arena *a, Kind *kind)
{
    Table by_key = {0};

    for (int i = 0; i < kind->members.count; i++) {
        const SolutionList candidates = kind->members.items[i].candidates;
        const Solution *rival = first_estimated(candidates);
        Solution *cheapest = candidates.items[0];

        if (cheapest != rival)
            cheapest->usual_us = cheapest->cost_us * rival->usual_us / rival->cost_us;
        for (int j = 0; j < candidates.count; j++) {
            if (!candidates.items[j]->usual_us)
                continue;

            const uint64_t key =
                j || cheapest == rival ? option_key(candidates.items[j]) : (uint64_t)i;
            Option **option = (Option **)table_slot(a, &by_key, &key, sizeof key);

            if (!*option) {
                list_push(a, &kind->options, *option = arena_new(a, Option));
                (*option)->of = arena_array(a, const Solution *, kind->members.count);
            }
            (*option)->of[i] = candidates.items[j];
        }
    }
}

/* Among the options taken, but for one; NULL if the member has none. */
static const Solution *best_of(const Kind *kind, int member, const Option *left_out)
{
    const Solution *best = NULL;

    for (int i = 0; i < kind->options.count; i++) {
        const Option *o = kind->options.items[i];
        const Solution *s = o->taken && o != left_out ? o->of[member] : NULL;

        best = s && (!best || s->usual_us < best->usual_us) ? s : best;
    }
    return best;
}

/* To have no solution is worse than any, but finite, so that gains can be added. */
static double loss_of(const Member *member, const Solution *s)
{
    return s ? member->stake * s->usual_us : 1e3;
}

/* Of taking the option, or of giving it up. `best` has each member's present solution. */
static double gain_of(const Kind *kind, const Option *o, const Solution *const *best)
{
    double gain = o->taken ? WORTH : -WORTH;

    for (int i = 0; i < kind->members.count; i++) {
        const Member *m = &kind->members.items[i];

        if (!o->taken)
            gain += fmax(0, loss_of(m, best[i]) - loss_of(m, o->of[i]));
        else if (best[i] == o->of[i])
            gain += loss_of(m, best[i]) - loss_of(m, best_of(kind, i, o));
    }
    return gain;
}

static void settle(Arena *a, Kind *kind, int machine)
{
    const Solution **best = arena_array(a, const Solution *, kind->members.count);

    gather_options(a, kind);
    for (;;) {
        Option *changed = NULL;
        double most = 1e-7; /* above rounding, so that this ends */

        for (int i = 0; i < kind->options.count; i++) {
            const double gain = gain_of(kind, kind->options.items[i], best);

            changed = gain > most ? kind->options.items[i] : changed;
            most = fmax(most, gain);
        }
        if (!changed)
            break;
        changed->taken = !changed->taken;
        for (int i = 0; i < kind->members.count; i++)
            best[i] = best_of(kind, i, NULL);
    }
    for (int i = 0; i < kind->members.count; i++)
        kind->members.items[i].kernel->solutions[machine] = best[i];
}

/* By Kernel.id. */
static const double *stakes_of(Arena *a, const Plan *plan, int machine)
{
    double *stakes = arena_array(a, double, plan->kernels.count);
    int classes = 0;

    for (int i = 0; i < plan->program->routines.count; i++)
        classes += plan->program->routines.items[i].entry->sizing.usual != NULL;
    for (int i = 0; classes && i < plan->program->routines.count; i++) {
        const CommandList commands = plan->program->routines.items[i].commands;
        double total_us = 0;

        for (int j = 0; j < commands.count; j++) {
            const Solution *s = commands.items[j]->kernel->solutions[machine];

            total_us += s->usual_us ? s->usual_us : s->cost_us;
        }
        for (int j = 0; j < commands.count; j++)
            stakes[commands.items[j]->kernel->id] += 1 / total_us / classes;
    }
    return stakes;
}

void plan_choose_alike(const Plan *plan, int machine, OpenChoiceList open)
{
    Arena *a = arena_create();
    const double *stakes = stakes_of(a, plan, machine);
    List(Kind *) kinds = {0};
    Table by_key = {0};

    for (const OpenChoice *c = open.items; c != list_end(open); c++) {
        if (!first_estimated(c->candidates))
            continue;

        const uint64_t key = kind_key(c->kernel);
        Kind **kind = (Kind **)table_slot(a, &by_key, &key, sizeof key);

        if (!*kind)
            list_push(a, &kinds, *kind = arena_new(a, Kind));
        list_push(a, &(*kind)->members, (Member){c->kernel, c->candidates, stakes[c->kernel->id]});
    }
    for (int i = 0; i < kinds.count; i++)
        settle(a, kinds.items[i], machine);
    arena_free(a);
}
