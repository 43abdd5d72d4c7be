/* Decides which values are stored.
 *
 * One sweep from the roots gives every other node an *owner*, the stored value whose expression
 * computes it. A node is stored instead when it has several owners, or when its owner would
 * compute it many times over, unless it is too cheap to matter. */
#include "passes/fusion/fusion.h"

#include "passes/layout.h"

#include <string.h>

enum {
    CHEAP_CHAIN = 4,    /* operations that several kernels may each repeat */
    TINY_COUNT = 64,    /* elements */
    SMALL_COUNT = 4096, /* below this, a kernel's launch costs more than repeating a map */
    SHORT_FOLD = 8,     /* a thread reduces so many by itself */
    LONG_COLUMN = 64,   /* and up to so many, if its neighbours read the neighbouring elements */
    CHEAP_TAPS = 16,    /* loads that cost less than storing a value and reading it back */
    LARGE_COUNT = 1 << 22,
    CHEAP_WORK = 8,        /* instructions that cost about as much as a load */
    LAUNCH_WORK = 1 << 26, /* and as a launch, over all threads */
    MAX_ROUTES = 8,        /* different indices at which an owner computes one node */
    MAX_SIBLINGS = 32,
};

/* How a node's owners use it. */
typedef struct {
    Node *owner;
    bool shared;        /* it has more than one */
    bool scattered;     /* its elements are not met in order, one for each element or row */
    double evaluations; /* of its elements, by one owner */
    int64_t inner;      /* the stride at which broadcasts on the way repeat it; 0 without any */

    /* What it is made from. */
    int chain;          /* the cheap operations that end in it */
    int work;           /* instructions, on the longest way of maps to one of its elements */
    int taps;           /* if it only blends what fixed gathers read, as a resize does: how many */
    const Node *column; /* a reduction along an outer axis, from which it follows elementwise */

    /* A hash of the views between it and its owner, for each way there. One more than MAX_ROUTES
     * means more. Stencils and butterflies multiply them at every step. */
    uint32_t routes[MAX_ROUTES + 1];
    int route_count;
} Use;

static void add_route(Use *use, uint32_t route)
{
    int i = 0;

    while (i < use->route_count && use->routes[i] != route)
        i++;
    if (i == use->route_count && i <= MAX_ROUTES)
        use->routes[use->route_count++] = route;
}

static void pass_routes(const Fusion *f, const Node *n, int operand, const Use *use, Use *to)
{
    const bool same_index = ops[n->op].keeps_index;
    const uint32_t step = (uint32_t)n->id * MAX_ROUTES + (uint32_t)operand;

    /* What is shared is stored, or ends a short chain. A stage runs over the owner's elements. */
    if (to->shared || facts_of(f, n)->stage) {
        if (to->shared)
            to->route_count = 0;
        add_route(to, 0);
        return;
    }
    for (int i = 0; i < use->route_count; i++)
        add_route(to, same_index ? use->routes[i] : (use->routes[i] + step) * 0x9e3779b1U);
}

/* Whether it takes a large value's mean or maximum away. The same again costs less than its store.
 */
static bool is_centring(const Node *n)
{
    return node_is_map(n, FN_SUB) && node_count(n) >= LARGE_COUNT &&
           n->inputs[1]->op == OP_BROADCAST && n->inputs[1]->entry != STATIC;
}

/* To repeat it would mean storing floats in place of bytes. */
static bool makes_codes(const Fusion *f, const Node *n)
{
    return node_is_map(n, FN_CAST) && dtype_is_byte(n->dtype) && n->entry != STATIC &&
           dtype_is_float(n->inputs[0]->dtype) && !f->options->old_layout && leaves_lax_form(f);
}

static bool is_cheap_step(const Fusion *f, const Node *n)
{
    int dynamic = 0;

    if (is_centring(n) || (node_is_map(n, FN_EXP) && is_centring(n->inputs[0])))
        return true;
    if (n->op != OP_MAP || fns[n->attrs.fn].cost > 1 || makes_codes(f, n))
        return n->op == OP_PAD;
    for (int i = 0; i < n->input_count; i++)
        dynamic += n->inputs[i]->entry != STATIC;
    return dynamic == 1 || node_count(n) <= TINY_COUNT;
}

static void measure_chain(const Fusion *f, const Node *n, Use *uses)
{
    const bool cheap = is_cheap_step(f, n) && !is_transparent(n);

    for (int i = 0; i < n->input_count && (cheap || is_transparent(n)); i++)
        uses[n->id].chain = (int)max64(uses[n->id].chain, uses[n->inputs[i]->id].chain);
    uses[n->id].chain += cheap && n->entry != STATIC;
}

/* What is computed from scalars alone is computed once. */
static int count_work(const Node *n, const Use *uses)
{
    int work = 0;

    if (n->entry == STATIC || (n->op != OP_MAP && !is_transparent(n)))
        return 0;
    for (int i = 0; i < n->input_count; i++)
        if (node_count(n->inputs[i]) > 1)
            work = (int)max64(work, uses[n->inputs[i]->id].work);
    if (n->op == OP_MAP)
        work += fns[n->attrs.fn].cost * (n->inputs[0]->dtype == DT_F64 ? 4 : 1);
    return (int)min64(work, MAX_EXPRESSION);
}

/* The elements of its operands that a node combines for one of its own. */
static int64_t fold_length(const Node *n)
{
    if (n->op == OP_REDUCE)
        return n->inputs[0]->shape.dims[n->attrs.fold.axis];
    if (n->op == OP_CONV)
        return shape_stride(n->inputs[1]->shape, 0);
    return n->op == OP_WINDOW ? node_tap_count(n) : 1;
}

static int64_t fold_stride(const Node *reduction)
{
    return shape_stride(reduction->shape, reduction->attrs.fold.axis);
}

/* Whether a block of threads can reduce it along an outer axis. A CPU's lanes do that in a loop. */
static bool is_column(const Fusion *f, const Node *n)
{
    return n->op == OP_REDUCE && fold_stride(n) > 1 && !facts_of(f, n)->total &&
           f->options->target.kind == TARGET_CUDA;
}

static const Node *source_column(const Fusion *f, const Node *n, const Use *uses)
{
    for (int i = 0; i < n->input_count && ops[n->op].keeps_index; i++)
        if (uses[n->inputs[i]->id].column)
            return uses[n->inputs[i]->id].column;
    return is_column(f, n) ? n : NULL;
}

static int count_taps(const Node *n, const Use *uses)
{
    const bool blends = ops[n->op].is_view || (n->op == OP_MAP && fns[n->attrs.fn].cost <= 1);
    int taps = 0;

    if (n->entry == STATIC)
        return 0;
    if (n->op == OP_GATHER && n->input_count == 2 && n->inputs[1]->entry == STATIC)
        return (int)max64(uses[n->inputs[0]->id].taps, 1);
    for (int i = 0; i < n->input_count && blends; i++) {
        if (n->inputs[i]->entry != STATIC && !uses[n->inputs[i]->id].taps)
            return 0;
        taps += uses[n->inputs[i]->id].taps;
    }
    return taps <= CHEAP_TAPS ? taps : 0;
}

/* The stride of the axes that a broadcast repeats, if they are one run; else 0. */
static int64_t repeat_stride(const Node *n)
{
    const Shape from = n->inputs[0]->shape;
    int axis = 0;

    while (axis < from.rank && from.dims[axis] == n->shape.dims[axis])
        axis++;
    while (axis < from.rank && from.dims[axis] == 1)
        axis++;

    const int64_t stride = shape_span(from, axis, from.rank);
    return stride == shape_span(n->shape, axis, from.rank) ? stride : 0;
}

/* Whether a broadcast repeats each element along a row, or along the column that it came from. */
static bool repeats_in_order(const Node *n, const Use *uses)
{
    const Node *column = uses[n->inputs[0]->id].column;

    return repeat_stride(n) == 1 || (column && repeat_stride(n) == fold_stride(column) &&
                                     node_count(n) == node_count(column->inputs[0]));
}

static bool keeps_order(const Fusion *f, const Node *n, int operand, const Use *uses)
{
    if (n->op == OP_BROADCAST)
        return repeats_in_order(n, uses);
    if (n->op == OP_SCATTER)
        return operand == SCATTER_UPDATES;
    return ops[n->op].keeps_index || facts_of(f, n)->stage;
}

/* Whether it is a reduction so long that several threads should share each result. */
static bool is_shared_work(const Fusion *f, const Node *n)
{
    if (is_column(f, n))
        return fold_length(n) >= LONG_COLUMN;
    return n->op == OP_REDUCE && fold_stride(n) == 1 && fold_length(n) > SHORT_FOLD;
}

/* Makes a reduction a stage of its owner, if the owner's rows can be its rows. */
static bool claim_stage(Fusion *f, const Node *n, const Use *use)
{
    if (n->op != OP_REDUCE || use->scattered || use->shared ||
        (fold_stride(n) > 1 && !is_column(f, n)) || (use->inner && use->inner != fold_stride(n)))
        return false;

    Facts *owner = facts_of(f, use->owner);
    const int64_t rows = node_count(n), width = fold_length(n), inner = fold_stride(n);
    const int64_t count = shape_count(domain_of(use->owner));
    const bool fits = count == rows * width || (count == rows && is_shared_work(f, n));

    if (width < 2 || owner->stages == MAX_STAGES ||
        (owner->width ? owner->rows != rows || owner->width != width || owner->inner != inner
                      : !fits))
        return false;
    owner->stages++;
    owner->rows = rows;
    owner->width = width;
    owner->inner = inner;
    return facts_of(f, n)->stage = true;
}

/* Whether it is small, but so costly and so often repeated that a kernel of its own pays. A
 * comparison leaves that to what it compares. */
static bool is_table(const Node *n, const Use *use)
{
    return n->op == OP_MAP && !fns[n->attrs.fn].compares && node_count(n) > 1 &&
           node_count(n) < SMALL_COUNT && use->work > CHEAP_WORK &&
           (double)shape_count(domain_of(use->owner)) * use->work > LAUNCH_WORK;
}

static bool is_worth_storing(Fusion *f, const Node *n, const Use *use)
{
    const double repeats = use->evaluations / (double)node_count(n);

    if (facts_of(f, use->owner)->size >= MAX_EXPRESSION)
        return true;
    if (is_transparent(n) || facts_of(f, n)->total || facts_of(f, n)->inlined)
        return false;
    if (f->options->unfused || use->route_count > MAX_ROUTES)
        return true;
    if (use->shared && (!is_cheap_step(f, n) || use->chain > CHEAP_CHAIN))
        return true;
    if (claim_stage(f, n, use))
        return false;
    if (fold_length(n) > 1) {
        const Facts *owner = facts_of(f, use->owner);
        const double threads =
            (double)max64(shape_count(domain_of(use->owner)), owner->rows * owner->width);
        const bool starves = fold_length(n) > SHORT_FOLD && threads < BUSY_THREADS &&
                             use->evaluations >= 4 * threads;
        const bool staged = owner->stages && n->op != OP_REDUCE && node_count(n) >= SMALL_COUNT;

        return is_shared_work(f, n) || starves ||
               (repeats > 1.5 && use->evaluations * (double)fold_length(n) > 16 * SMALL_COUNT) ||
               (staged && keeps_folds_from_stages(f));
    }
    if (use->taps && use->taps * use->route_count * repeats <= CHEAP_TAPS)
        return false;
    /* A value that is the same along a row is computed once a chunk, which is cheap enough. */
    return use->scattered && ((repeats >= 2 && node_count(n) >= SMALL_COUNT) ||
                              (is_table(n, use) && leaves_lax_form(f)));
}

/* An index or a mask serves a whole row of a gather or a scatter, so it counts once. So does each
 * side of a padding or of a pair: the side not taken is rarely worth a kernel to avoid. */
static double operand_evaluations(const Fusion *f, const Node *n, int operand, double evaluations)
{
    const double count = (double)node_count(n->inputs[operand]);
    const bool once = n->op == OP_PAD || (n->op == OP_CONCAT && n->input_count == 2) ||
                      (n->op == OP_GATHER && operand > 0) || n->op == OP_SCATTER;

    if (is_heavy(n) || facts_of(f, n)->stage)
        return count;
    if (once)
        return evaluations * count / (double)max64(shape_count(domain_of(n)), 1);
    return evaluations * (double)fold_length(n);
}

/* What the kernel of `n` reads for an operand. A product follows a gather of matrices itself. */
static Node *operand_read(Fusion *f, const Node *n, int operand)
{
    const Node *gather = operand == 1 && is_product(n) ? matrices_of(f->graph, n).gather : NULL;

    return (gather ? gather : n)->inputs[operand];
}

/* No one order of elements suits repeats along both rows and columns. */
static void pass_repeats(int64_t inner, Use *to)
{
    to->scattered |= inner && to->inner && to->inner != inner;
    to->inner = inner ? inner : to->inner;
}

static void pass_to_operands(Fusion *f, Node *n, Use *uses)
{
    const Use *use = &uses[n->id];

    for (int i = 0; i < n->input_count; i++) {
        if (!n->inputs[i])
            continue;

        Use *operand = &uses[operand_read(f, n, i)->id];
        const double evaluations = operand_evaluations(f, n, i, use->evaluations);
        operand->shared |= use->shared || (operand->owner && operand->owner != use->owner);
        operand->owner = use->owner;
        operand->scattered |= use->scattered || !keeps_order(f, n, i, uses);
        pass_repeats(n->op == OP_BROADCAST ? repeat_stride(n) : 0, operand);
        pass_repeats(facts_of(f, n)->stage ? 0 : use->inner, operand);
        pass_routes(f, n, i, use, operand);
        if (evaluations > operand->evaluations)
            operand->evaluations = evaluations;
    }
}

static void sweep(Fusion *f, Use *uses)
{
    const NodeList nodes = f->graph->nodes;

    for (int i = 0; i < nodes.count; i++) {
        const Node *n = nodes.items[i];

        measure_chain(f, n, uses);
        uses[n->id].column = source_column(f, n, uses);
        uses[n->id].work = count_work(n, uses);
        uses[n->id].taps = count_taps(n, uses);
    }
    for (int i = nodes.count - 1; i >= 0; i--) {
        Node *n = nodes.items[i];
        Facts *v = facts_of(f, n);
        Use *use = &uses[n->id];

        if (n->entry == STATIC || (!v->stored && !use->owner))
            continue;
        v->rows = v->width = v->inner = v->fold = v->size = v->stages = 0;
        v->stage = false;
        v->stored = v->stored || is_worth_storing(f, n, use);
        if (v->stored) {
            *use = (Use){.owner = n, .evaluations = (double)shape_count(domain_of(n))};
            add_route(use, 0);
            claim_stage(f, n, use);
        }
        facts_of(f, use->owner)->size += use->route_count * (int)max64(n->input_count - 1, 1);
        if (fold_length(n) > 1 && !v->stage && !v->total && !is_product(n))
            facts_of(f, use->owner)->fold = max64(facts_of(f, use->owner)->fold, fold_length(n));
        pass_to_operands(f, n, uses);
    }
}

static int64_t gathered_length(const Node *gather)
{
    const Shape from = gather->inputs[0]->shape;

    return shape_span(from, gather->input_count - 1, from.rank);
}

/* Whether attention can read rows of `length` through this gather, as it does pages of keys: they
 * are gathered whole, from what lies in memory in the type that the kernel loads, or as codes. */
static bool follows_gather(const Fusion *f, const Node *user, const Node *n, int64_t length)
{
    if (user->op != OP_ATTENTION || n->op != OP_GATHER || gathered_length(n) % length ||
        f->options->unfused)
        return false;

    const Node *source = without_views(n->inputs[0]);
    const Facts *v = facts_of(f, source);
    const bool codes = source->dtype == DT_U8 || (v->decoded && !v->stored);

    return source->entry != STATIC && (!uses_tensor_cores(f->options, user) || codes ||
                                       source->dtype == operand_type(f->options, user));
}

/* Stores what a product or attention reads: the value under the operand's views if the kernel can
 * follow them, else a dense copy. Returns whether that is news. */
static bool store_operand(Fusion *f, const Node *user, Node *operand, bool dense)
{
    ExprPool *p = &f->exprs;
    const int64_t length = shape_last(operand->shape);
    const bool on_gpu = f->options->target.kind == TARGET_CUDA;
    const int lanes = on_gpu && has_byte_operands(f->options, user) ? ARG_ALIGNMENT
                      : uses_tensor_cores(f->options, user) || (on_gpu && user->op == OP_ATTENTION)
                          ? lanes_for(length, target_lanes(&f->options->target))
                          : 1;
    const Expr *row = index_var(p, VAR_ROW, node_count(operand) / length);
    const Expr *column = index_join(p, index_var(p, VAR_CHUNK, length / lanes), lanes,
                                    index_var(p, VAR_LANE, lanes));
    const Expr *whole = index_join(p, row, length, column), *index = whole;
    const bool decodes = user->op == OP_ATTENTION && operand != user->inputs[ATTENTION_Q];
    Node *n = operand;

    if (operand->entry == STATIC)
        return false;
    for (; !facts_of(f, n)->stored; n = n->inputs[0]) {
        if (is_transparent(n))
            index = view_index(p, n, index);
        else if (follows_gather(f, user, n, length))
            index = index_mod(p, index, gathered_length(n)); /* as if each index were 0 */
        else if (!decodes || !facts_of(f, n)->decoded)
            break;
    }
    if (dense ? index != whole || node_count(n) != node_count(operand)
              : !index_is_adjacent(index, lanes))
        n = operand;

    Facts *v = facts_of(f, n);
    const bool news = !v->stored || !v->operand;
    v->stored = v->operand = true;
    return news;
}

/* Whether a GPU copies faster than it reads through a transpose: along rows that it takes one at a
 * time, or at as many places in an image as it has. */
static bool wants_dense_operand(const Node *n)
{
    if (n->op == OP_GATHER)
        return n->input_count > 2 && gathered_length(n) >= SHORT_FOLD &&
               4 * node_count(n) >= node_count(n->inputs[0]);
    return n->op == OP_SCAN || n->op == OP_SORT;
}

/* No trip should compute again what all of them read, unless it is one number. */
static void store_invariants(Fusion *f, const Node *loop)
{
    for (int i = 0; i < loop->input_count; i++) {
        const Node *x = without_views(loop->inputs[i]);

        if (x->entry != STATIC && (x->op != OP_MAP || node_count(x) > 1))
            facts_of(f, x)->stored = true;
    }
}

/* Whether it is made of products' results, element by element, in at most `*steps`. */
static bool follows_products(const Node *n, int *steps)
{
    if (n->entry == STATIC || is_product(n) ||
        (n->op == OP_GATHER && n->inputs[0]->entry == STATIC))
        return true;
    if (--*steps < 0 || (n->op != OP_MAP && !ops[n->op].is_view))
        return false;
    for (int i = 0; i < n->input_count; i++)
        if (!follows_products(n->inputs[i], steps))
            return false;
    return true;
}

/* Rounding by rows needs them whole, so it is no epilogue. What leads up to it still can be, and a
 * gate's weights then lie the same way whether or not a product rounds its input. */
static void store_before_rounding(Fusion *f, const Node *n)
{
    const bool rounds = n->op == OP_MAP && fn_rounds_to_codes(n->attrs.fn);
    int steps = MAX_EXPRESSION;

    if (!rounds || without_views(n->inputs[1])->op != OP_MAP || n->inputs[1]->entry == STATIC)
        return;

    const Node *x = without_views(n->inputs[0]);
    if (x->entry != STATIC && follows_products(x, &steps))
        facts_of(f, x)->stored = true;
}

static bool store_required(Fusion *f, Node *n)
{
    bool news = false;

    if (n->entry == STATIC)
        return false;
    if (is_heavy(n) || n->op == OP_SCATTER || !n->input_count || ops[n->op].is_root)
        facts_of(f, n)->stored = true;
    if (n->op == OP_SCATTER && n->inputs[SCATTER_X]->entry != STATIC)
        facts_of(f, without_reshape(n->inputs[SCATTER_X]))->stored = true;
    if (f->options->target.kind == TARGET_CUDA && wants_dense_operand(n) &&
        turns_axes(without_reshape(n->inputs[0])))
        facts_of(f, without_reshape(n->inputs[0]))->stored = true;
    if (node_is_collective(n))
        facts_of(f, without_reshape(n->inputs[0]))->stored = true;
    if (n->op == OP_LOOP)
        store_invariants(f, n);
    store_before_rounding(f, n);
    if (is_product(n)) {
        Node *codes = encoded_input(n).codes;

        news |= store_operand(f, n, codes ? codes : n->inputs[0], n->op == OP_CONV);
        if (!matrices_of(f->graph, n).stack)
            news |= store_operand(f, n, n->inputs[1], false);
    }
    for (int i = ATTENTION_Q; n->op == OP_ATTENTION && i <= ATTENTION_V; i++)
        news |= store_operand(f, n, n->inputs[i], false);
    return news;
}

/* A product's epilogue stores sums of strips, and later ones add them up for their own rows. */
static void find_total(Fusion *f, const Node *n)
{
    Facts *v = facts_of(f, n);

    if (totals_strips(n)) {
        v->total = facts_of(f, n->inputs[0])->stored = true;
    } else if (n->entry != STATIC && (n->op == OP_MAP || n->op == OP_RESHAPE)) {
        v->total = true;
        for (int i = 0; i < n->input_count; i++)
            v->total &= n->inputs[i]->entry == STATIC || facts_of(f, n->inputs[i])->total;
    }
}

static bool ends_expression(void *context, const Node *n)
{
    return n->entry == STATIC || facts_of(context, n)->stored;
}

static void find_leaves(Fusion *f)
{
    const NodeList nodes = f->graph->nodes;

    for (int i = 0; i < nodes.count; i++) {
        Node *n = nodes.items[i];
        Facts *v = facts_of(f, n);
        NodeList operands = {0};

        v->leaves = v->readers = (NodeList){0};
        if (!v->stored)
            continue;

        Arena *scratch = arena_create();
        for (int j = n->op == OP_SCATTER ? SCATTER_UPDATES : 0; j < n->input_count; j++)
            if (n->inputs[j])
                list_push(scratch, &operands, operand_read(f, n, j));

        const NodeList inside =
            graph_closure(scratch, operands.items, operands.count, ends_expression, f);
        for (int j = 0; j < inside.count; j++) {
            if (!facts_of(f, inside.items[j])->stored)
                continue;
            list_push(f->arena, &v->leaves, inside.items[j]);
            list_push(f->arena, &facts_of(f, inside.items[j])->readers, n);
        }
        arena_free(scratch);
    }
}

/* Products of one input with weights of one form share a kernel, if their columns fill chunks. */
static void find_siblings(Fusion *f, Table *families, Node *n)
{
    const Matrices m = matrices_of(f->graph, n);
    const Quantized q = quantized_operand(f->graph, n);
    const bool alone =
        !m.stack || shape_last(n->shape) % 8 || group_count(n) > 1 || f->options->unfused;
    const intptr_t key[] = {
        alone ? n->id : n->inputs[0]->id,
        alone,
        n->op == OP_CONV ? (intptr_t)n->attrs.window.axes : 0,
        m.gather ? m.gather->inputs[1]->id : -1,
        m.stack ? m.stack->shape.dims[0] : 0,
        q.bits,
        q.e4m3,
        q.rounds,
        q.group,
        q.parts[2] != NULL,
        operand_type(f->options, n),
    };
    void **siblings = table_slot(f->arena, families, key, sizeof key);

    if (!*siblings || ((NodeList *)*siblings)->count == MAX_SIBLINGS)
        *siblings = arena_new(f->arena, NodeList);
    if (m.stack && !q.bits && n->op == OP_CONTRACT &&
        shape_equal(without_reshape(m.stack)->shape,
                    SHAPE(shape_last(n->shape), m.stack->shape.dims[2])))
        facts_of(f, without_reshape(m.stack))->matrix = true;
    facts_of(f, n)->siblings = *siblings;
    list_push(f->arena, facts_of(f, n)->siblings, n);
}

/* Whether all that uses `n` is products that can compute it themselves, as whole rows of their `a`.
 */
static bool only_feeds_prologues(Fusion *f, const Node *n, int64_t width, const NodeList *users)
{
    for (int i = 0; i < users[n->id].count; i++) {
        Node *user = users[n->id].items[i];

        if (user->op == OP_CONTRACT && user->inputs[1] != n) {
            const Product problem = product_problem(f, user);

            if ((width && problem.k != width) ||
                !target_takes_prologue(&f->options->target, &problem))
                return false;
        } else if ((user->op != OP_RESHAPE && user->op != OP_BROADCAST) ||
                   (user->op == OP_BROADCAST && width &&
                    (shape_last(n->shape) != width || shape_last(user->shape) != width)) ||
                   facts_of(f, user)->stored || !only_feeds_prologues(f, user, width, users)) {
            return false;
        }
    }
    return true;
}

static void mark_prologue(Fusion *f, const Node *n, const NodeList *users)
{
    facts_of(f, n)->stored = false;
    facts_of(f, n)->prologue = true;
    for (int i = 0; i < users[n->id].count; i++)
        if (is_transparent(users[n->id].items[i]))
            mark_prologue(f, users[n->id].items[i], users);
}

/* Products of few rows compute their input themselves, unless the kernel before could as well. */
static void choose_prologue(Fusion *f, Node *a, const NodeList *users)
{
    Facts *v = facts_of(f, a);

    if (!v->stored || !v->operand || !a->input_count || is_heavy(a) || a->op == OP_SCATTER ||
        v->fold || v->inner > 1 || (v->width && v->rows * v->width != node_count(a)))
        return;
    for (int i = 0; i < v->leaves.count; i++)
        if (!v->width && v->leaves.items[i]->input_count && v->leaves.items[i]->op != OP_ATTENTION)
            return;
    if (only_feeds_prologues(f, a, v->width, users))
        mark_prologue(f, a, users);
}

static void find_products(Fusion *f)
{
    const NodeList nodes = f->graph->nodes, *users = graph_users(f->scratch, f->graph);
    Table families = {0};

    for (int i = 0; i < nodes.count; i++)
        if (is_product(nodes.items[i]))
            find_siblings(f, &families, nodes.items[i]);
    for (int i = 0; i < nodes.count && !f->options->unfused; i++)
        choose_prologue(f, nodes.items[i], users);
}

/* A loop's results share its kernel. */
static void find_loops(Fusion *f)
{
    Table loops = {0};

    for (int i = 0; i < f->graph->nodes.count; i++) {
        Node *n = f->graph->nodes.items[i];

        if (n->op != OP_LOOP || n->entry == STATIC)
            continue;

        void **siblings = loop_slot(f->arena, &loops, n);
        if (!*siblings)
            *siblings = arena_new(f->arena, NodeList);
        facts_of(f, n)->siblings = *siblings;
        list_push(f->arena, facts_of(f, n)->siblings, n);
    }
}

void find_boundaries(Fusion *f)
{
    const NodeList nodes = f->graph->nodes;
    Use *uses = arena_array(f->scratch, Use, f->facts_count);
    bool moved = true;

    for (int i = 0; i < nodes.count; i++)
        store_required(f, nodes.items[i]);
    for (int i = 0; i < nodes.count && takes_strips(f->options, INT64_MAX); i++)
        find_total(f, nodes.items[i]);
    while (moved) {
        memset(uses, 0, (size_t)f->facts_count * sizeof *uses);
        sweep(f, uses);
        find_leaves(f);
        moved = separate_updates(f);
        for (int i = 0; i < nodes.count; i++)
            moved |= store_required(f, nodes.items[i]);
    }
    find_products(f);
    find_loops(f);
    find_leaves(f);
}
