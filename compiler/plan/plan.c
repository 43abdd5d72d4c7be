/* The planner's pipeline: choose kernels, order each entry, place every buffer, count the bytes. */
#include "base/checked.h"
#include "plan/pack.h"
#include "plan/steps.h"

enum { FENCE_BYTES = 1024 };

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

const char *command_kind_name(CommandKind kind)
{
    static const char *const names[] = {[COMMAND_LAUNCH] = "launch",
                                        [COMMAND_COPY] = "copy",
                                        [COMMAND_ALL_REDUCE] = "all_reduce",
                                        [COMMAND_ALL_GATHER] = "all_gather"};

    return names[kind];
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
    Parcel *parcels = arena_array(scratch, Parcel, f->buffer_count);
    int count = 0;

    for (int i = 0; i < f->buffer_count; i++)
        if (r->temporaries.items[i]->device == device)
            parcels[count++] =
                (Parcel){lifetimes[i].first, lifetimes[i].last + 1, f->sizes[i] + 2 * fence, 0};

    Packing packing = pack_parcels(parcels, count, (PackOptions){.steps = BRIEF_STEPS});
    const int64_t enough = percent_above(packing.lower_bound, 1);

    if (packing.height > enough && !fence)
        packing = pack_parcels(parcels, count, (PackOptions){LONG_STEPS, enough});
    for (int i = 0; i < f->buffer_count; i++)
        if (r->temporaries.items[i]->device == device)
            r->temporaries.items[i]->offset = parcels++->offset + fence;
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

static Plan *plan_as_placed(Arena *a, Program *program, const PlanOptions *options)
{
    Plan *plan = arena_new(a, Plan);

    plan->program = program;
    plan->fence_bytes = options->guard ? FENCE_BYTES : 0;
    plan->schedules = arena_array(a, Schedule, program->routines.count);
    plan_choose(a, plan, options);
    plan_lay_out(a, plan);
    plan->lifetimes = arena_array(a, Lifetime, plan->buffers.count);
    for (int i = 0; i < program->routines.count; i++)
        schedule(a, plan, &program->routines.items[i], &plan->schedules[i],
                 options->serial || options->guard || program->devices.count > 1);
    plan_widen_slots(a, plan);
    plan_account(a, plan);
    plan->fingerprint = plan_fingerprint(plan, options->lax);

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
    plan_check_limits(a, plan, options->memory_limit);
    return plan;
}
