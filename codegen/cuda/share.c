/* Kernels that share their code.
 *
 * An entry's size classes have nearly the same kernels, and compiling each would take most of a
 * build. So kernels whose text differs only in marked integers become one piece of code, which
 * takes those integers with its launch. An integer on which they all agree stays a constant. */
#include "codegen/cuda/cuda.h"

#include "base/checked.h"
#include "codegen/cuda/members.h"
#include "codegen/print.h"
#include "runtime/program.h"
#include "target/cuda/families.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    Kernel *kernel;
    List(int) integers; /* the marked ones, in order */
} Member;

typedef List(Member) Group;

/* Whether its template reads each marked size through the kernel's object. */
static bool can_share(const Kernel *k, const Solution *s)
{
    if (s->family == &map_family || s->family == &rows_family)
        return k->in_class;
    return k->in_class && k->extent.live && k->extent.var == VAR_ROW &&
           (s->family == &gemm_persistent_family || s->family == &gemm_wgmma_family);
}

/* Its text without its name and without the marked integers, which go to the member. */
static const char *pattern_of(Arena *a, Arena *scratch, Member *member, const Solution *s)
{
    Kernel nameless = *member->kernel;
    Writer text = {.arena = scratch}, pattern = {.arena = scratch};

    nameless.name = "";
    cuda_emit_marked(&text, &nameless, s, 0);
    for (char *at = text.text, *mark;;) {
        if (!(mark = strchr(at, NUMBER_MARK))) {
            emit_bytes(&pattern, at, strlen(at));
            return pattern.text;
        }
        emit_bytes(&pattern, at, (size_t)(mark + 1 - at));
        list_push(a, &member->integers, (int)strtol(mark + 1, &at, 10));
    }
}

static bool agree(const Group *g, int place, int other_member, int other_place)
{
    for (int i = 0; i < g->count; i++)
        if (g->items[i].integers.items[place] !=
            g->items[other_member < 0 ? i : other_member].integers.items[other_place])
            return false;
    return true;
}

/* For each marked integer, which of the launch's numbers it is, or -1 if it is a constant. Fills
 * `places` with the first place of each number, and counts them; -1 if they are too many. */
static int find_numbers(const Group *g, int *numbers, int places[INGOT_MAX_NUMBERS])
{
    int count = 0;

    for (int place = 0; place < g->items[0].integers.count; place++) {
        int number = 0;

        numbers[place] = -1;
        if (agree(g, place, 0, place))
            continue;
        while (number < count && !agree(g, place, -1, places[number]))
            number++;
        if (number == INGOT_MAX_NUMBERS)
            return -1;
        if (number == count)
            places[count++] = place;
        numbers[place] = number;
    }
    return count;
}

/* Replaces a constant's declaration, if the text ends with one up to its value. */
static bool redeclare(Writer *w, const Group *g, int place)
{
    const char *line = strrchr(w->text, '\n') + 1, *start = line + strspn(line, " ");
    char name[64];
    int64_t unit = 0;

    if (sscanf(start, "static constexpr %*s %63s", name) != 1)
        return false;
    for (int i = 0; i < g->count; i++)
        unit = gcd64(unit, g->items[i].integers.items[place]);
    writer_truncate(w, (size_t)(start - w->text));
    emit(w, "const Multiple<%" PRId64 "> %s = ", unit, name);
    return true;
}

static const char *shared_text(Arena *a, const Group *g, int machine, const int *numbers, int count)
{
    const Kernel *owner = g->items[0].kernel;
    Writer marked = {.arena = a}, w = {.arena = a};
    char *at, *mark;

    emit_line(&w, "// %s, and %d more", kernel_summary(a, owner), g->count - 1);
    cuda_emit_marked(&marked, owner, owner->solutions[machine], count);
    at = marked.text;
    for (int place = 0; (mark = strchr(at, NUMBER_MARK)); place++) {
        emit_bytes(&w, at, (size_t)(mark - at));
        at = mark + 1;
        if (numbers[place] < 0)
            continue;
        at += strspn(at, "0123456789");
        emit(&w, redeclare(&w, g, place) ? "{n%d}" : "n%d", numbers[place]);
    }
    emit_bytes(&w, at, strlen(at));
    return w.text;
}

static void share(Arena *a, const Group *g, int machine)
{
    int *numbers = arena_array(a, int, g->items[0].integers.count), places[INGOT_MAX_NUMBERS];
    const int count = find_numbers(g, numbers, places);

    if (g->count == 1 || count < 0)
        return;

    const char *text = shared_text(a, g, machine, numbers, count);
    for (int i = 0; i < g->count; i++) {
        Kernel *k = g->items[i].kernel;
        Solution *s = arena_copy(a, k->solutions[machine], sizeof *s);

        s->shared = (SharedCode){.owner = g->items[0].kernel, .text = text};
        for (int number = 0; number < count; number++)
            list_push(a, &s->shared.numbers, g->items[i].integers.items[places[number]]);
        k->solutions[machine] = s;
    }
}

void cuda_share_code(Arena *a, const Plan *plan)
{
    for (int machine = 0; machine < plan->program->target.machine_count; machine++) {
        List(Group *) groups = {0};
        Table by_pattern = {0};

        for (int i = 0; i < plan->compiled.count; i++) {
            Member member = {.kernel = plan->compiled.items[i]};
            const Solution *s = member.kernel->solutions[machine];

            if (!can_share(member.kernel, s))
                continue;

            Arena *scratch = arena_create();
            void **group = table_slot_name(a, &by_pattern, pattern_of(a, scratch, &member, s));

            if (!*group)
                list_push(a, &groups, *group = arena_new(a, Group));
            list_push(a, (Group *)*group, member);
            arena_free(scratch);
        }
        for (int i = 0; i < groups.count; i++)
            share(a, groups.items[i], machine);
    }
}
