#include "target/target.h"

#include "base/checked.h"
#include "target/cpu/cpu.h"
#include "target/cuda/costs.h"
#include "target/cuda/families.h"
#include "target/cuda/limits.h"

#include <math.h>
#include <string.h>

enum { CUDA_LANES = 8 };
enum { FROM_HOPPER = FEATURE_CLUSTERS | FEATURE_OVERLAP | FEATURE_BULK_COPY | FEATURE_SLOW_MMA };

/* Code also runs on all later GPUs, and some of those give a block no more than this. */
enum { PORTABLE_KIB = 99 };

#define GPU(...) (&(const Machine){.kind = TARGET_CUDA, .costs = &fitted_costs, __VA_ARGS__})
#define FIGURES(count, kib, block_kib, gb_per_s, tflops)                                           \
    .processors = (count), .processor_shared_bytes = (kib) << 10,                                  \
    .shared_bytes = (block_kib) << 10, .bytes_per_us = (gb_per_s)*1e3,                             \
    .flops_per_us = (tflops)*1e6

/* Best first. */
static const Machine *const cuda_machines[] = {
    GPU(.name = "sm_120", .capability = 120, .features = FROM_HOPPER, .least_toolkit = 1208,
        FIGURES(170, 99, PORTABLE_KIB, 1700, 200)),
    GPU(.name = "sm_100", .capability = 100, .features = FROM_HOPPER, .least_toolkit = 1208,
        FIGURES(148, 227, PORTABLE_KIB, 7500, 900)),
    GPU(.name = "sm_90a", .capability = 90, .features = FROM_HOPPER | FEATURE_WGMMA | FEATURE_EXACT,
        FIGURES(132, 227, 227, 3200, 800)),
    GPU(.name = "sm_90", .capability = 90, .features = FROM_HOPPER,
        FIGURES(132, 227, PORTABLE_KIB, 3200, 600)),
    GPU(.name = "sm_89", .capability = 89, FIGURES(128, 99, PORTABLE_KIB, 950, 165)),
    GPU(.name = "sm_86", .capability = 86, FIGURES(72, 99, PORTABLE_KIB, 570, 120)),
    GPU(.name = "sm_80", .capability = 80, FIGURES(108, 163, PORTABLE_KIB, 1800, 280)),
    NULL,
};

static const Family copy_family;
static const Family *const cuda_families[] = {CUDA_FAMILIES, &copy_family, &nccl_family, NULL};

/* The driver makes copies. The estimate is for PCIe. */
static void propose_copy(Arena *a, const Machine *m, const Kernel *k, SolutionList *list)
{
    enum { LATENCY_US = 5, BYTES_PER_US = 25000 };

    (void)m;
    solution_add(a, list, &copy_family)->cost_us = LATENCY_US + kernel_bytes(a, k) / BYTES_PER_US;
}

static const Family copy_family = {"copy", NULL, TARGET_CUDA, KERNEL_EXTERNAL, propose_copy};

const Machine *cuda_machine_for(int capability)
{
    for (const Machine *const *m = cuda_machines; *m; m++)
        if (machine_has(*m, FEATURE_EXACT) ? (*m)->capability == capability
                                           : (*m)->capability <= capability)
            return *m;
    return NULL;
}

static const char *machine_names(Arena *a, const Machine *const *machines)
{
    Writer w = {.arena = a};

    for (int i = 0; machines[i]; i++)
        emit(&w, "%s%s", i ? ", " : "", machines[i]->name);
    return w.text;
}

Target target_create(Arena *a, TargetKind kind, const char *archs)
{
    const Machine *const *machines = kind == TARGET_CUDA ? cuda_machines : cpu_machines;
    const int limit = kind == TARGET_CUDA ? MAX_MACHINES : 1;
    Target t = {.kind = kind};
    uint32_t chosen = 0;

    if (!archs)
        archs = kind == TARGET_CUDA ? "sm_90a" : cpu_native_machine()->name;
    do {
        const char *name = arena_text(a, archs, strcspn(archs, ","));
        int i = 0;

        while (machines[i] && strcmp(machines[i]->name, name) != 0)
            i++;
        if (!machines[i])
            fail("unknown architecture '%s'; this target has %s", name, machine_names(a, machines));
        chosen |= 1U << i;
        archs += strlen(name);
    } while (*archs++);
    for (int i = 0; machines[i]; i++) {
        if (!(chosen >> i & 1))
            continue;
        if (t.machine_count == limit)
            fail("a build for this target holds at most %d of its architectures", limit);
        t.machines[t.machine_count++] = machines[i];
    }
    return t;
}

Solution *solution_add(Arena *a, SolutionList *list, const Family *family)
{
    Solution *s = arena_new(a, Solution);

    s->family = family;
    list_push(a, list, s);
    return s;
}

void solution_set(Arena *a, Solution *s, const char *name, int64_t value)
{
    list_push(a, &s->parameters, (Parameter){name, value});
}

bool parameter_is_launched(const Parameter *p)
{
    return strcmp(p->name, "blocks") == 0;
}

int64_t solution_get(const Solution *s, const char *name)
{
    for (int i = 0; i < s->parameters.count; i++)
        if (strcmp(s->parameters.items[i].name, name) == 0)
            return s->parameters.items[i].value;
    BUG("'%s' has no parameter '%s'", s->family->name, name);
}

const char *solution_text(Arena *a, const Solution *s)
{
    Writer w = {.arena = a};

    emit(&w, "%s", s->family->name);
    for (int i = 0; i < s->parameters.count; i++)
        emit(&w, " %s=%" PRId64, s->parameters.items[i].name, s->parameters.items[i].value);
    return w.text;
}

static void fill_defaults(Solution *s)
{
    for (int axis = 0; axis < 3; axis++) {
        s->grid[axis] = max64(s->grid[axis], 1);
        s->cluster[axis] = (int)max64(s->cluster[axis], 1);
    }
}

/* A map of a split weight gets a twin for the cold stack, whatever the family. */
static void add_cold_map(Arena *a, const Kernel *k, Solution *s)
{
    for (int i = 0; kernel_split(k) && i < s->maps.count; i++) {
        TensorMap twin = s->maps.items[i];

        if (twin.arg == k->product.layout.codes) {
            twin.name = "map_cold";
            twin.arg = kernel_split(k)->cold[0];
            list_push(a, &s->maps, twin);
        }
    }
}

SolutionList target_solutions(Arena *a, const Machine *m, const Kernel *k)
{
    SolutionList list = {0};

    for (const Family *const *f = m->kind == TARGET_CUDA ? cuda_families : cpu_families; *f; f++)
        if ((*f)->kind == k->kind)
            (*f)->propose(a, m, k, &list);

    /* An insertion sort, because it is stable. */
    for (int i = 0; i < list.count; i++) {
        Solution *s = list.items[i];
        int place = i;

        ASSERT(s->shared_bytes <= m->shared_bytes);
        fill_defaults(s);
        add_cold_map(a, k, s);
        for (; place > 0 && list.items[place - 1]->cost_us > s->cost_us; place--)
            list.items[place] = list.items[place - 1];
        list.items[place] = s;
    }
    return list;
}

double target_halves_us(const Machine *m, const Kernel *k)
{
    const double us = k->solutions[0]->cost_us, launch_us = 2, usual_share = 0.7;
    const bool multiplies = k->kind == KERNEL_PRODUCT || k->kind == KERNEL_ATTENTION;
    Arena *a = arena_create();
    const double least = fmax(kernel_bytes(a, k) / 2 / m->bytes_per_us,
                              multiplies ? kernel_flops(k) / m->flops_per_us : 0);

    arena_free(a);
    return fmin(us, fmax(launch_us + least / usual_share, multiplies ? 0 : us / 2));
}

int target_lanes(const Target *t)
{
    return t->kind == TARGET_CUDA ? CUDA_LANES : cpu_panel(t->machines[0]);
}

int target_panel(const Target *t)
{
    return t->kind == TARGET_CUDA ? 0 : cpu_panel(t->machines[0]);
}

bool target_multiplies_bytes(const Target *t)
{
    return t->kind == TARGET_CPU || target_takes_codes(t);
}

bool target_takes_prologue(const Target *t, const Product *p)
{
    for (int i = 0; i < t->machine_count; i++)
        if (!(t->kind == TARGET_CUDA ? cuda_takes_prologue : cpu_takes_prologue)(t->machines[i], p))
            return false;
    return true;
}

bool target_takes_strips(const Target *t, const Product *p)
{
    return t->kind == TARGET_CUDA && dtype_is_half(p->dtype) && p->m > GEMV_MAX_TOKENS;
}

bool target_takes_codes(const Target *t)
{
    for (int i = 0; i < t->machine_count; i++)
        if (!machine_has(t->machines[i], FEATURE_BULK_COPY | FEATURE_WGMMA))
            return false;
    return true;
}

/* A small norm costs the latency of a step, which folding always beats. For a large one, the work
 * that moves into the epilogues must be small beside the products, and must save a store. */
bool target_gains_by_folding(const Target *t, Shape shape, bool input_is_kept)
{
    enum { SMALL_ELEMENTS = 1 << 20, LONG_ROW = 512 };

    return shape_count(shape) <= SMALL_ELEMENTS ||
           (machine_has(t->machines[0], FEATURE_WGMMA) && shape_last(shape) >= LONG_ROW &&
            !input_is_kept);
}

bool target_takes_attention(const Target *t, const Attention *attention)
{
    for (int i = 0; i < t->machine_count; i++)
        if (!(t->kind == TARGET_CUDA ? cuda_takes_attention : cpu_takes_attention)(t->machines[i],
                                                                                   attention))
            return false;
    return true;
}
