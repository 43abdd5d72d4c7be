/* Gathers stored values into kernels.
 *
 * Values are taken by their distance from the inputs. Each tries to join the latest kernel that it
 * depends on: all else it needs is then ready before that kernel, so no cycle can form. It may join
 * if it reads that kernel's values only at its own element, or its own row. */
#include "passes/fusion/fusion.h"

#include <stdlib.h>

enum { MAX_MEMBERS = 12 };

typedef struct {
    Node *node;
    int depth;
} Ranked;

static int compare_ranked(const void *left, const void *right)
{
    const Ranked *a = left, *b = right;

    return a->depth != b->depth ? a->depth - b->depth : a->node->id - b->node->id;
}

NodeList predecessors(const Fusion *f, const Node *n)
{
    const Facts *v = facts_of(f, n);
    NodeList all = {0};

    for (int i = 0; i < v->leaves.count; i++)
        list_push(f->scratch, &all, v->leaves.items[i]);
    for (int i = 0; i < v->awaits.count; i++)
        list_push(f->scratch, &all, v->awaits.items[i]);
    if (v->replaces)
        list_push(f->scratch, &all, v->replaces);
    return all;
}

/* State writes wait for readers with any id, so they are ranked last: deferred ones, which are
 * themselves such readers, and then the others. */
static int ranking_round(const Facts *v, const Node *n)
{
    return n->op != OP_WRITE ? 0 : v->deferred ? 1 : 2;
}

static NodeList order_values(Fusion *f, NodeList nodes)
{
    List(Ranked) ranked = {0};
    NodeList ordered = {0};

    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < nodes.count; i++) {
            Node *n = nodes.items[i];
            Facts *v = facts_of(f, n);

            if (!v->stored || !n->input_count || v->done || ranking_round(v, n) != round ||
                !shape_count(domain_of(n)))
                continue;

            const NodeList before = predecessors(f, n);
            v->depth = 1;
            for (int j = 0; j < before.count; j++)
                v->depth = (int)max64(v->depth, facts_of(f, before.items[j])->depth + 1);
            list_push(f->scratch, &ranked, (Ranked){n, v->depth});
        }
    }
    if (ranked.count)
        qsort(ranked.items, (size_t)ranked.count, sizeof(Ranked), compare_ranked);
    for (int i = 0; i < ranked.count; i++)
        list_push(f->arena, &ordered, ranked.items[i].node);
    return ordered;
}

bool group_has_room(const Fusion *f, const Group *group, const Node *n)
{
    const Facts *v = facts_of(f, n);

    return group->size + v->size <= 2 * MAX_EXPRESSION && group->stages + v->stages <= MAX_STAGES;
}

void bundle_add(Fusion *f, Group *group, Bundle *bundle, Node *n)
{
    Facts *v = facts_of(f, n);

    v->group = group;
    v->bundle = bundle;
    group->size += is_heavy(n) ? 0 : v->size;
    group->stages += v->stages;
    if (v->width && !group->head) {
        bundle->count = v->rows * v->width;
        bundle->width = v->width;
        bundle->inner = v->inner;
    }
    list_push(f->arena, &bundle->members, n);
}

/* Whether `n` is sums of strips that the segment can make. */
static bool sums_strips_of(const Fusion *f, const Group *group, const Bundle *b, const Node *n)
{
    const Node *x = strip_operand(n), *head = group->head;

    if (!x || head->op != OP_CONTRACT || head->dtype != DT_F32 ||
        head->precision >= PRECISION_WIDE || !takes_strips(f->options, head->shape.dims[1]))
        return false;
    for (int i = 0; i < group->bundles.count; i++)
        if (group->bundles.items[i]->length % STRIP_WIDTH)
            return false;
    return b->source_count == 1 && !b->pair_distance && node_count(x) == b->count &&
           shape_stride(x->shape, 0) == b->length && facts_of(f, n)->stages == 1 &&
           !facts_of(f, n->inputs[0])->stored && !facts_of(f, x)->stored;
}

/* Whether a stage that joined the bundle would repeat a member's loops. */
static bool repeats_folds(const Fusion *f, const Bundle *b)
{
    bool folds = false;

    for (int i = 0; i < b->members.count; i++)
        folds |= facts_of(f, b->members.items[i])->fold > 0;
    return folds && keeps_folds_from_stages(f);
}

/* Whether the bundle's domain can be the value's. */
static bool domain_suits(const Fusion *f, const Group *group, const Bundle *b, const Node *n)
{
    const Facts *v = facts_of(f, n);
    const int64_t count = shape_count(domain_of(n));

    if (group->head && (v->width || v->fold))
        return !v->fold && sums_strips_of(f, group, b, n);
    if (v->width)
        return b->count == v->rows * v->width && !repeats_folds(f, b) &&
               (!b->width || (b->width == v->width && b->inner == v->inner));
    return count == b->count || (b->width && count * b->width == b->count && !v->fold);
}

const Expr *row_element(ExprPool *p, const Expr *row, const Expr *place, int64_t width,
                        int64_t inner)
{
    if (inner == 1)
        return index_join(p, row, width, place);
    place = index_join(p, index_div(p, row, inner), width, place);
    return index_join(p, place, inner, index_mod(p, row, inner));
}

/* The accesses of `n` as a member of the bundle. `at` gets the bundle's element and row indices. */
static AccessList accesses_within(Fusion *f, const Bundle *b, int64_t width, Node *n,
                                  const Expr *at[2])
{
    ExprPool *p = &f->exprs;
    const int64_t inner = facts_of(f, n)->width ? facts_of(f, n)->inner : b->inner;
    AccessList accesses = {0};

    at[1] = index_var(p, VAR_ROW, b->count / width);
    at[0] = row_element(p, at[1], index_var(p, VAR_CHUNK, width), width, max64(inner, 1));
    if (b->source_count && facts_of(f, n)->width)
        n = strip_operand(n);
    find_accesses(f, n, at[shape_count(domain_of(n)) != b->count], at[0], &accesses);
    return accesses;
}

/* A state write may share a kernel with readers of the state that read just the element it writes.
 */
static bool may_overwrite(Fusion *f, const Bundle *b, int64_t width, const Node *write,
                          Node *reader)
{
    const Node *old = facts_of(f, write)->awaits.items[0];
    const Expr *at[2];

    if (write->op != OP_WRITE || reader == old || reader->op == OP_SCATTER ||
        facts_of(f, reader)->bundle != b || is_heavy(reader) || node_count(old) != b->count)
        return false;

    const AccessList accesses = accesses_within(f, b, width, reader, at);
    for (int i = 0; i < accesses.count; i++)
        if (accesses.items[i].node == old && accesses.items[i].index != at[0])
            return false;
    return true;
}

static bool may_join(Fusion *f, const Group *group, const Bundle *b, Node *n)
{
    const Facts *v = facts_of(f, n);
    const int64_t width = v->width ? v->width : b->width ? b->width : b->count;
    const Expr *at[2];

    if (b->members.count >= MAX_MEMBERS || !group_has_room(f, group, n) ||
        !domain_suits(f, group, b, n) ||
        (n->op == OP_SCATTER && (!v->replaces || facts_of(f, v->replaces)->group == group)))
        return false;
    for (int i = 0; i < v->awaits.count; i++)
        if (facts_of(f, v->awaits.items[i])->group == group &&
            !may_overwrite(f, b, width, n, v->awaits.items[i]))
            return false;

    const AccessList accesses = accesses_within(f, b, width, n, at);
    for (int i = 0; i < accesses.count; i++) {
        const Node *x = accesses.items[i].node;
        const Facts *source = facts_of(f, x);

        if (source->group == group && (source->bundle != b || x->op == OP_SCATTER ||
                                       accesses.items[i].index != at[node_count(x) != b->count]))
            return false;
    }
    return true;
}

static bool join(Fusion *f, Group *group, Bundle *b, Node *n)
{
    if (!b || !may_join(f, group, b, n))
        return false;
    bundle_add(f, group, b, n);
    return true;
}

/* A scan or a sort has no epilogue, but it can write straight to an output that alone reads it,
 * and only reshapes it or widens its positions. */
static bool join_sequence(Fusion *f, Node *n)
{
    const Node *x = n->inputs[0];
    const DType to = x->dtype;

    while (!facts_of(f, x)->stored &&
           (x->op == OP_RESHAPE || (node_is_map(x, FN_CAST) && x->dtype == to)))
        x = x->inputs[0];
    if ((x->op != OP_SCAN && x->op != OP_SORT) || x->entry == STATIC ||
        facts_of(f, x)->readers.count != 1)
        return false;

    const bool widens = x->op == OP_SORT && to == DT_I64 && f->options->target.kind == TARGET_CUDA;
    if ((to != x->dtype && !widens) || node_output_count(n))
        return false;

    Group *group = facts_of(f, x)->group;
    Bundle *bundle = arena_copy(f->arena, &(Bundle){.count = node_count(x)}, sizeof *bundle);
    list_push(f->arena, &group->bundles, bundle);
    list_push(f->arena, &bundle->members, n);
    facts_of(f, n)->group = group;
    return true;
}

/* Joins the kernel that makes its latest operand; failing that, rides along in the last kernel. */
static bool join_existing(Fusion *f, GroupList groups, Node *n)
{
    const NodeList before = predecessors(f, n);
    const Facts *latest = NULL;

    for (int i = 0; i < before.count; i++) {
        const Facts *v = facts_of(f, before.items[i]);

        if (v->group && (!latest || v->group->position > latest->group->position))
            latest = v;
    }
    if (n->op == OP_OUTPUT && join_sequence(f, n))
        return true;
    if (latest && join(f, latest->group, latest->bundle, n))
        return true;

    Group *last = groups.count ? groups.items[groups.count - 1] : NULL;
    return last && !last->head && join(f, last, last->bundles.items[0], n);
}

GroupList form_groups(Fusion *f, NodeList nodes)
{
    const NodeList ordered = order_values(f, nodes);
    GroupList groups = {0};

    for (int i = 0; i < ordered.count; i++) {
        Node *n = ordered.items[i];

        clear_scratch(f);
        if (facts_of(f, n)->group ||
            (!is_heavy(n) && !f->options->unfused && join_existing(f, groups, n)))
            continue;

        Group *group = arena_new(f->arena, Group);
        group->position = groups.count;
        list_push(f->arena, &groups, group);
        if (is_heavy(n)) {
            group->head = n;
            facts_of(f, n)->group = group;
            if (is_product(n))
                arrange_columns(f, group);
        }
        if (!is_heavy(n) || n->op == OP_ATTENTION) {
            Bundle *bundle = arena_new(f->arena, Bundle);

            bundle->count = shape_count(domain_of(n));
            list_push(f->arena, &group->bundles, bundle);
            bundle_add(f, group, bundle, n);
        }
    }
    return groups;
}
