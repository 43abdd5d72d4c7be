/* The planner's pipeline: choose kernels, order each entry, place every buffer, count the bytes. */
#include "base/checked.h"
#include "plan/pack.h"
#include "plan/steps.h"

#include <stdlib.h>

enum { FENCE_BYTES = 1024, NAMED_BUFFERS = 5 };

/* Search is brief while it can gain little: a build should not wait for the last percent. */
static const int64_t BRIEF_STEPS = 20000000, LONG_STEPS = 400000000;

const char *buffer_kind_name(BufferKind kind)
{
    static const char *const names[] = {
        [BUFFER_ACTIVATION] = "activation", [BUFFER_WORKSPACE] = "workspace",
        [BUFFER_WEIGHT] = "weight",         [BUFFER_STATE] = "state",
        [BUFFER_INPUT] = "input",           [BUFFER_OUTPUT] = "output",
    };
    return names[kind];
}

/* The activations that some command uses, then this plan's workspaces. */
static void collect_temporaries(Arena *a, Routine *r)
{
    BufferList activations = {0}, workspaces = {0};
    Arena *scratch = arena_create();
    Table seen = {0};

    for (int i = 0; i < r->commands.count; i++) {
        const BufferList used = command_temporaries(scratch, r->commands.items[i]);

        for (int j = 0; j < used.count; j++) {
            Buffer *b = used.items[j];
            const uintptr_t key = (uintptr_t)b;
            void **slot = table_slot(scratch, &seen, &key, sizeof key);
            BufferList *list = b->kind == BUFFER_WORKSPACE ? &workspaces : &activations;

            if (!*slot)
                list_push(a, list, b);
            *slot = b;
        }
    }
    for (int i = 0; i < workspaces.count; i++)
        list_push(a, &activations, workspaces.items[i]);
    r->temporaries = activations;
    arena_free(scratch);
}

/* Numbers the buffers, and lays them one after another from `offset`. Returns their end. */
static int64_t lay_out(Arena *a, Plan *plan, BufferList buffers, int64_t offset, int64_t fence)
{
    for (int i = 0; i < buffers.count; i++) {
        Buffer *b = buffers.items[i];

        b->id = plan->buffers.count;
        b->offset = offset + fence;
        list_push(a, &plan->buffers, b);
        offset = checked_add(NULL, offset, round_up(b->bytes, BUFFER_ALIGNMENT) + 2 * fence);
    }
    return offset;
}

static void lay_out_all(Arena *a, Plan *plan)
{
    const Program *p = plan->program;
    const int64_t fence = plan->fence_bytes;

    plan->memory.weights = lay_out(a, plan, p->weights, 0, 0);
    plan->memory.state = lay_out(a, plan, p->states, 0, fence);
    for (int i = 0; i < p->routines.count; i++) {
        Routine *r = &p->routines.items[i];
        Schedule *s = &plan->schedules[i];

        collect_temporaries(a, r);
        s->staging_bytes = lay_out(a, plan, r->inputs, 0, fence);
        s->staging_bytes = lay_out(a, plan, r->outputs, s->staging_bytes, fence);
        s->unshared_bytes = lay_out(a, plan, r->temporaries, 0, fence);
    }
}

static void reorder(Arena *a, Arena *scratch, Routine *r, Schedule *s)
{
    const Flow flow = flow_create(scratch, r);
    const int *order = order_commands(scratch, &flow);

    s->as_written = r->commands.items;
    r->commands.items = arena_array(a, Command *, r->commands.count);
    r->commands.capacity = r->commands.count;
    for (int i = 0; i < r->commands.count; i++) {
        r->commands.items[i] = s->as_written[order[i]];
        r->commands.items[i]->id = i;
    }
}

static int64_t percent_above(int64_t bytes, int percent)
{
    return bytes + bytes / 100 * percent;
}

/* Gives the temporaries their offsets, and returns the size of the arena. */
static int64_t place(Arena *scratch, const Routine *r, const Flow *f, const Lifetime *lifetimes,
                     int64_t fence)
{
    Block *blocks = arena_array(scratch, Block, f->buffer_count);

    for (int i = 0; i < f->buffer_count; i++)
        blocks[i] = (Block){lifetimes[i].first, lifetimes[i].last + 1, f->sizes[i] + 2 * fence, 0};

    Packing packing = pack_blocks(blocks, f->buffer_count, (PackOptions){.steps = BRIEF_STEPS});
    const int64_t enough = percent_above(packing.lower_bound, 1);

    if (packing.height > enough && !fence)
        packing = pack_blocks(blocks, f->buffer_count, (PackOptions){LONG_STEPS, enough});
    for (int i = 0; i < f->buffer_count; i++)
        r->temporaries.items[i]->offset = blocks[i].offset + fence;
    return packing.height;
}

static void schedule(Arena *a, Plan *plan, Routine *r, Schedule *s, bool serial)
{
    const Target *target = &plan->program->target;
    Arena *scratch = arena_create();
    ForkList forks = {0};

    reorder(a, scratch, r, s);

    const Flow flow = flow_create(scratch, r);
    const Lifetime *lifetimes = flow_lifetimes(scratch, &flow, NULL);
    Lifetime *lengthened = flow_lifetimes(scratch, &flow, NULL);

    s->lower_bound_bytes = flow_peak(scratch, &flow, NULL);
    if (target->kind == TARGET_CUDA && !serial)
        forks = forks_find(scratch, target->machines[0], r, &flow, lengthened);
    s->arena_bytes = place(scratch, r, &flow, lengthened, plan->fence_bytes);
    if (forks.count && s->arena_bytes > percent_above(s->lower_bound_bytes, 1)) {
        forks.count = 0;
        s->arena_bytes = place(scratch, r, &flow, lifetimes, plan->fence_bytes);
    }
    forks_link(a, r, forks);

    s->branches = forks.count > 0;
    for (int i = 0; i < r->commands.count; i++)
        s->cost_us += r->commands.items[i]->kernel->solutions[0]->cost_us;
    for (int i = 0; i < forks.count; i++)
        s->cost_us -= forks.items[i].saved_us;
    for (int i = 0; i < r->temporaries.count; i++)
        plan->lifetimes[r->temporaries.items[i]->id] = lifetimes[i];
    arena_free(scratch);
}

static void account(Plan *plan)
{
    const Program *p = plan->program;
    Memory *m = &plan->memory;

    for (int i = 0; i < p->routines.count; i++) {
        m->arena = max64(m->arena, plan->schedules[i].arena_bytes);
        m->staging = max64(m->staging, plan->schedules[i].staging_bytes);
    }
    for (int i = 0; i < plan->kernels.count; i++)
        for (int j = 0; j < p->target.machine_count; j++) {
            const int64_t bytes = plan->kernels.items[i]->solutions[j]->scratch_bytes;

            m->thread_scratch = max64(m->thread_scratch, round_up(bytes, BUFFER_ALIGNMENT));
        }
    m->total = checked_add(NULL, checked_add(NULL, m->weights, m->state),
                           checked_add(NULL, m->arena, m->staging));
}

static int by_falling_size(const void *left, const void *right)
{
    const Buffer *x = *(Buffer *const *)left, *y = *(Buffer *const *)right;

    return x->bytes != y->bytes ? (x->bytes < y->bytes ? 1 : -1) : x->id - y->id;
}

static _Noreturn void refuse(Arena *a, const Plan *plan, int64_t limit)
{
    const Memory *m = &plan->memory;
    const size_t count = (size_t)plan->buffers.count;
    Buffer **sorted =
        (Buffer **)arena_copy(a, (void *)plan->buffers.items, count * sizeof(Buffer *));
    Writer w = {.arena = a};

    qsort((void *)sorted, count, sizeof(Buffer *), by_falling_size);
    emit_line(&w,
              "the model needs %s (%" PRId64 " bytes), over the memory limit of %s (%" PRId64
              " bytes)",
              bytes_text(a, m->total), m->total, bytes_text(a, limit), limit);
    emit_line(&w, "  weights %s, state %s, arena %s, staging %s", bytes_text(a, m->weights),
              bytes_text(a, m->state), bytes_text(a, m->arena), bytes_text(a, m->staging));
    emit(&w, "  the largest buffers:");
    for (size_t i = 0; i < count && i < NAMED_BUFFERS; i++)
        emit(&w, "\n  %12s  %-10s  %s: %s", bytes_text(a, sorted[i]->bytes),
             buffer_kind_name(sorted[i]->kind), sorted[i]->name,
             type_text(a, sorted[i]->dtype, sorted[i]->shape));
    fail("%s", writer_text(&w));
}

Plan *plan_create(Arena *a, Program *program, const PlanOptions *options)
{
    Plan *plan = arena_new(a, Plan);

    plan->program = program;
    plan->fence_bytes = options->guard ? FENCE_BYTES : 0;
    plan->schedules = arena_array(a, Schedule, program->routines.count);
    plan_choose(a, plan, options);
    lay_out_all(a, plan);
    plan->lifetimes = arena_array(a, Lifetime, plan->buffers.count);
    for (int i = 0; i < program->routines.count; i++)
        schedule(a, plan, &program->routines.items[i], &plan->schedules[i],
                 options->serial || options->guard);
    account(plan);
    plan->fingerprint = plan_fingerprint(plan);

    const char *flaw = plan_verify(a, plan);

    if (flaw)
        BUG("the plan is unsound: %s", flaw);
    if (options->memory_limit && plan->memory.total > options->memory_limit)
        refuse(a, plan, options->memory_limit);
    return plan;
}

Guard plan_guard(Arena *a, const Plan *plan, const Command *command)
{
    const BufferList used = command_temporaries(a, command);
    Guard guard = {.fenced = command_writes(a, command)};

    for (int i = 0; i < used.count; i++)
        if (plan->lifetimes[used.items[i]->id].last == command->id)
            list_push(a, &guard.dying, used.items[i]);
    return guard;
}
