/* Kernel choice. Repeated layers share one kernel, so each problem is solved and compiled once. */
#include "base/checked.h"
#include "plan/steps.h"

#include <string.h>

static const char *const kind_names[] = {
    [KERNEL_ROWS] = "rows", [KERNEL_PRODUCT] = "product", [KERNEL_ATTENTION] = "attention",
    [KERNEL_SCAN] = "scan", [KERNEL_SORT] = "sort",       [KERNEL_LOOP] = "loop",
};

typedef struct {
    Arena *arena;
    Plan *plan;
    const PlanOptions *options;
    Table by_identity;
    List(uint64_t) hashes;
    OpenChoiceList open[MAX_MACHINES];
} Chooser;

const char *kernel_key_text(Arena *a, uint64_t key)
{
    return arena_format(a, "%016" PRIx64, key);
}

static void solve(Chooser *c, Kernel *k, uint64_t hash)
{
    const Target *target = &c->plan->program->target;
    const char *key = kernel_key_text(c->arena, hash);

    for (int i = 0; i < target->machine_count; i++) {
        const Machine *m = target->machines[i];
        const SolutionList candidates = target_solutions(c->arena, m, k);
        const Solution *chosen = NULL;

        if (!candidates.count)
            BUG("no family runs %s on %s", kernel_summary(c->arena, k), m->name);
        if (c->options->choose)
            chosen = c->options->choose(c->options->choose_context, m, k, key, candidates);
        k->solutions[i] = chosen ? chosen : candidates.items[0];
        if (!chosen && k->extent.usual)
            list_push(c->arena, &c->open[i], (OpenChoice){k, candidates});
    }
}

/* The kernel's own key, unless the lax plan has another kernel for that problem at that place. */
static uint64_t key_for(Arena *a, const Plan *lax, int routine, const Command *command)
{
    const uint64_t own = kernel_key(a, command->kernel);
    const CommandList others =
        lax ? lax->program->routines.items[routine].commands : (CommandList){0};
    uint64_t key = own;

    for (int i = 0; i < others.count; i++)
        if (lax->keys[others.items[i]->kernel->id] == own)
            return own;
    for (int i = 0; i < others.count && key == own; i++) {
        const Command *other = others.items[i];

        if (!strcmp(loc_text(a, other->loc), loc_text(a, command->loc)) &&
            !strcmp(kernel_summary(a, other->kernel), kernel_summary(a, command->kernel)))
            key = lax->keys[other->kernel->id];
    }
    return key;
}

static Kernel *intern(Chooser *c, int routine, const Command *command)
{
    Kernel *k = command->kernel;
    Arena *scratch = arena_create();
    void **slot = table_slot_name(c->arena, &c->by_identity, kernel_identity(scratch, k));

    if (!*slot) {
        const uint64_t hash = key_for(scratch, c->options->lax, routine, command);

        *slot = k;
        k->in_class = c->plan->program->routines.items[routine].entry->sizing.usual;
        k->id = c->plan->kernels.count;
        k->name = arena_format(c->arena, "%s_%d",
                               command->kind == COMMAND_LAUNCH ? kind_names[k->kind]
                                                               : command_kind_name(command->kind),
                               k->id);
        list_push(c->arena, &c->plan->kernels, k);
        list_push(c->arena, &c->hashes, hash);
        solve(c, k, hash);
    }
    arena_free(scratch);
    return *slot;
}

/* One arena serves whichever machine runs the program, so the largest request counts. */
static Buffer *workspace_for(Arena *a, const Target *target, const Kernel *k)
{
    int64_t bytes = 0;

    for (int i = 0; i < target->machine_count; i++)
        bytes = max64(bytes, k->solutions[i]->workspace_bytes);
    if (!bytes)
        return NULL;

    const Buffer workspace = {
        .kind = BUFFER_WORKSPACE,
        .name = arena_format(a, "%s workspace", k->name),
        .dtype = DT_U8,
        .shape = SHAPE(bytes),
        .bytes = bytes,
    };
    return arena_copy(a, &workspace, sizeof workspace);
}

static void choose_for(Chooser *chooser, bool launches)
{
    const Program *p = chooser->plan->program;

    for (int i = 0; i < p->routines.count; i++) {
        const Routine *r = &p->routines.items[i];

        for (int j = 0; j < r->commands.count; j++) {
            Command *c = r->commands.items[j];

            if ((c->kind == COMMAND_LAUNCH) == launches)
                c->kernel = intern(chooser, i, c);
        }
    }
}

static void add_workspaces(Arena *a, const Program *p)
{
    for (int i = 0; i < p->routines.count; i++) {
        const Routine *r = &p->routines.items[i];

        for (int j = 0; j < r->commands.count; j++) {
            Command *c = r->commands.items[j];

            c->workspace = workspace_for(a, &p->target, c->kernel);
            if (c->workspace)
                c->workspace->device = c->device;
        }
    }
}

int plan_code_count(const Plan *plan)
{
    int count = 0;

    for (int i = 0; i < plan->compiled.count; i++)
        for (int m = 0; m < plan->program->target.machine_count; m++)
            count += kernel_code_owner(plan->compiled.items[i], m)->id == i;
    return count;
}

void plan_choose(Arena *a, Plan *plan, const PlanOptions *options)
{
    Chooser chooser = {.arena = a, .plan = plan, .options = options};

    choose_for(&chooser, true);
    plan->compiled = plan->kernels;
    choose_for(&chooser, false);
    plan->keys = chooser.hashes.items;
    for (int m = 0; m < plan->program->target.machine_count; m++)
        plan_choose_alike(plan, m, chooser.open[m]);
    add_workspaces(a, plan->program);
}
