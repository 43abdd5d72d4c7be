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
            void **slot = table_slot_address(scratch, &seen, b);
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

/* Each device's, then the host's. */
static void lay_out_weights(Arena *a, Plan *plan)
{
    Program *p = plan->program;
    const int devices = program_device_count(p);
    BufferList sorted = {0};
    int64_t start = 0;

    for (int index = 0; index <= devices; index++) {
        Place *place = index < devices ? &plan->devices[index] : &plan->host;
        BufferList own = {0};

        for (int i = 0; i < p->weights.count; i++) {
            Buffer *b = p->weights.items[i];

            if (index == (b->space == SPACE_DEVICE ? b->device : devices)) {
                list_push(a, &own, b);
                list_push(a, &sorted, b);
            }
        }
        place->tensors = own.count;
        place->memory.weights = lay_out(a, plan, own, start, 0) - start;
        start += place->memory.weights;
    }
    p->weights = sorted;
}

static void lay_out_all(Arena *a, Plan *plan)
{
    const Program *p = plan->program;
    const int64_t fence = plan->fence_bytes;

    lay_out_weights(a, plan);
    plan->devices[0].memory.state = lay_out(a, plan, p->states, 0, fence);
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

/* Gives one device's temporaries their offsets, and returns the size of its arena. */
static int64_t place_on(Arena *scratch, const Routine *r, const Flow *f, const Lifetime *lifetimes,
                        int64_t fence, int device)
{
    Block *blocks = arena_array(scratch, Block, f->buffer_count);
    int count = 0;

    for (int i = 0; i < f->buffer_count; i++)
        if (r->temporaries.items[i]->device == device)
            blocks[count++] =
                (Block){lifetimes[i].first, lifetimes[i].last + 1, f->sizes[i] + 2 * fence, 0};

    Packing packing = pack_blocks(blocks, count, (PackOptions){.steps = BRIEF_STEPS});
    const int64_t enough = percent_above(packing.lower_bound, 1);

    if (packing.height > enough && !fence)
        packing = pack_blocks(blocks, count, (PackOptions){LONG_STEPS, enough});
    for (int i = 0; i < f->buffer_count; i++)
        if (r->temporaries.items[i]->device == device)
            r->temporaries.items[i]->offset = blocks++->offset + fence;
    return packing.height;
}

static void place(Arena *scratch, const Plan *plan, const Routine *r, const Flow *f,
                  const Lifetime *lifetimes, Schedule *s)
{
    for (int device = 0; device < program_device_count(plan->program); device++)
        s->device_arena_bytes[device] =
            place_on(scratch, r, f, lifetimes, plan->fence_bytes, device);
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
    place(scratch, plan, r, &flow, lengthened, s);
    if (forks.count && s->device_arena_bytes[0] > percent_above(s->lower_bound_bytes, 1)) {
        forks.count = 0;
        place(scratch, plan, r, &flow, lifetimes, s);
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

/* Moves a device's temporaries past the arenas of the devices before it, which end at `start`. */
static void join_arena(Plan *plan, int device, int64_t start)
{
    Memory *m = &plan->devices[device].memory;

    for (int e = 0; e < plan->program->routines.count; e++) {
        const BufferList temporaries = plan->program->routines.items[e].temporaries;
        Schedule *s = &plan->schedules[e];

        for (int i = 0; i < temporaries.count; i++)
            if (temporaries.items[i]->device == device) {
                temporaries.items[i]->offset += start;
                s->arena_bytes = start + s->device_arena_bytes[device];
            }
        m->arena = max64(m->arena, s->device_arena_bytes[device]);
    }
}

/* A resident expert is counted where the first of its layer's buffers lies. */
static void count_experts(Arena *a, Plan *plan)
{
    const Program *p = plan->program;
    int *devices = arena_array(a, int, p->expert_layers.count);

    for (int i = p->weights.count - 1; i >= 0; i--) {
        const Buffer *b = p->weights.items[i];

        if (b->expert_layer && b->space == SPACE_DEVICE)
            devices[b->expert_layer - p->expert_layers.items] = b->device;
    }
    for (int layer = 0; layer < p->expert_layers.count; layer++) {
        const ExpertLayer *l = &p->expert_layers.items[layer];

        for (int i = 0; i < l->count; i++)
            (l->resident[i] ? &plan->devices[devices[layer]] : &plan->host)->experts++;
    }
}

static void add_up(Memory *m)
{
    m->total = checked_add(NULL, checked_add(NULL, m->weights, m->state),
                           checked_add(NULL, m->arena, m->staging));
}

static void account(Plan *plan)
{
    const Program *p = plan->program;
    Memory *m = &plan->memory, *first = &plan->devices[0].memory;

    for (int i = 0; i < p->routines.count; i++)
        first->staging = max64(first->staging, plan->schedules[i].staging_bytes);
    *m = (Memory){.state = first->state, .staging = first->staging};
    for (int device = 0; device < program_device_count(p); device++) {
        Memory *own = &plan->devices[device].memory;

        join_arena(plan, device, m->arena);
        add_up(own);
        m->weights += own->weights;
        m->arena = checked_add(NULL, m->arena, own->arena);
    }
    add_up(m);
    add_up(&plan->host.memory);
    for (int i = 0; i < plan->kernels.count; i++)
        for (int j = 0; j < p->target.machine_count; j++) {
            const int64_t bytes = plan->kernels.items[i]->solutions[j]->scratch_bytes;

            m->thread_scratch = max64(m->thread_scratch, round_up(bytes, BUFFER_ALIGNMENT));
        }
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

static void check_budgets(Arena *a, const Plan *plan)
{
    const Program *p = plan->program;

    for (int i = 0; i < p->devices.count; i++) {
        const Memory *m = &plan->devices[i].memory;
        const int64_t budget = p->devices.items[i].budget_bytes;

        if (m->total > budget)
            fail("device %d needs %s (%" PRId64 " bytes), over its budget of %s (%" PRId64
                 " bytes)\n"
                 "  weights %s, state %s, arena %s, staging %s%s",
                 i, bytes_text(a, m->total), m->total, bytes_text(a, budget), budget,
                 bytes_text(a, m->weights), bytes_text(a, m->state), bytes_text(a, m->arena),
                 bytes_text(a, m->staging),
                 i ? ""
                   : "\n  the first device holds all state, and the weights of kernels that touch "
                     "state, inputs or outputs");
    }
}

static Plan *plan_as_placed(Arena *a, Program *program, const PlanOptions *options)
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
                 options->serial || options->guard || program->devices.count > 1);
    account(plan);
    count_experts(a, plan);
    plan->fingerprint = plan_fingerprint(plan);

    const char *flaw = plan_verify(a, plan);

    if (flaw)
        BUG("the plan is unsound: %s", flaw);
    return plan;
}

Plan *plan_create(Arena *a, Program *program, const PlanOptions *options)
{
    Plan *plan = plan_as_placed(a, program, options);

    if (options->devices.count && !program->devices.count) {
        program->devices = options->devices;
        if (program->devices.count > 1) {
            plan_spread(a, program, &plan->memory);
            plan = plan_as_placed(a, program, options);
        }
    }
    check_budgets(a, plan);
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
