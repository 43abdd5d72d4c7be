/* Lowers attention, and keeps what has an element for each score out of memory. */
#include "passes/fusion/attention.h"

enum {
    INLINED_COST = 32,  /* the most instructions worth spending on each score to avoid a load */
    MAX_PAIRWISE = 256, /* nodes that are followed from an operand */
    GATHER_COST = 4,
    FEW_SCORES = 1 << 18, /* these do not repay a kernel of their own */
    MAX_STORED = 1 << 27, /* and more would take too much memory */
};

/* Of queries and keys, in one head. */
static int64_t pair_count(const Node *attention)
{
    return attention->shape.dims[1] * attention->inputs[ATTENTION_K]->shape.dims[1];
}

static bool is_pairwise(int operand)
{
    return operand == ATTENTION_MASK || operand == ATTENTION_BIAS || operand >= ATTENTION_TERMS;
}

/* Whether the operand is worth a closer look. A small mask or bias takes little memory. */
static bool is_studied(const Node *attention, int operand)
{
    return attention->inputs[operand] && is_pairwise(operand) &&
           (operand >= ATTENTION_TERMS || is_long_attention(attention));
}

/* Whether a GPU is better off if it stores so many elements than if attention computes them. Its
 * few warps hide no latency, so there they take several times as long as in a map. */
static bool may_store(const Fusion *f, const Node *n)
{
    return f->options->target.kind == TARGET_CUDA && n->entry != STATIC &&
           node_count(n) >= FEW_SCORES && node_count(n) <= MAX_STORED;
}

/* For one element. A check is a branch, so the loads of one score would wait for those of the last.
 */
static int own_cost(const Fusion *f, const Node *n, int64_t pairs)
{
    if (n->op != OP_GATHER)
        return n->op == OP_MAP ? fns[n->attrs.fn].cost : 0;
    for (int i = 1; n->attrs.gather.checked && may_store(f, n) && i < n->input_count; i++) {
        const Node *index = without_views(n->inputs[i]);

        if (node_count(index) >= pairs && index->op != OP_IOTA && leaves_lax_form(f))
            return INLINED_COST + 1;
    }
    return GATHER_COST;
}

/* Lists the nodes behind `n` that have `pairs` elements or more, and returns their cost; more than
 * INLINED_COST if they need a tensor of that size. */
static int list_pairwise(Fusion *f, Node *n, int64_t pairs, NodeList *list)
{
    if (node_count(n) < pairs || node_listed(*list, n))
        return 0;
    if (!is_elementary(n) || n->dtype == DT_F64 || list->count == MAX_PAIRWISE)
        return INLINED_COST + 1;

    int cost = own_cost(f, n, pairs);
    list_push(f->scratch, list, n);
    for (int i = n->op == OP_GATHER; i < n->input_count; i++)
        cost += list_pairwise(f, n->inputs[i], pairs, list);
    return cost;
}

static void inline_operand(Fusion *f, Node *x, int64_t pairs)
{
    NodeList list = {0};

    if (list_pairwise(f, x, pairs, &list) > INLINED_COST)
        return;
    for (int i = 0; i < list.count; i++) {
        Facts *v = facts_of(f, list.items[i]);

        v->inlined = true;
        v->lazy |= list.items[i]->entry == STATIC;
    }
}

/* The cost of what `n` computes for each of its elements. What it repeats is stored anyway. */
static int cost_of_each(Fusion *f, Node *n, int64_t pairs, NodeList *seen)
{
    if (n->entry == STATIC || !is_elementary(n) || n->op == OP_BROADCAST ||
        seen->count == MAX_PAIRWISE || node_listed(*seen, n))
        return 0;

    int cost = own_cost(f, n, pairs);
    list_push(f->scratch, seen, n);
    for (int i = n->op == OP_GATHER; i < n->input_count; i++)
        cost += cost_of_each(f, n->inputs[i], pairs, seen);
    return cost;
}

/* Has a mask, a bias or a term stored in the order of the scores, if it is costly. */
static bool store_costly(Fusion *f, Node *x, int64_t pairs)
{
    if (!x || !may_store(f, x) || cost_of_each(f, x, pairs, &(NodeList){0}) <= INLINED_COST)
        return false;
    return facts_of(f, without_reshape(x))->stored = leaves_lax_form(f);
}

/* Kernels decode the keys and values that they see, where codes lie under views and gathers. */
static void inline_decoding(Fusion *f, Node *x)
{
    while (is_transparent(x) || x->op == OP_GATHER)
        x = x->inputs[0];
    if (x->entry != STATIC && node_is_map(x, FN_DECODE) && x->inputs[0]->dtype == DT_U8)
        facts_of(f, x)->inlined = facts_of(f, x)->decoded = true;
}

void find_inlined_values(Fusion *f)
{
    for (int i = 0; i < f->graph->nodes.count && !f->options->unfused; i++) {
        const Node *n = f->graph->nodes.items[i];

        for (int j = 0; n->op == OP_ATTENTION && n->entry != STATIC && j < n->input_count; j++) {
            if (j == ATTENTION_K || j == ATTENTION_V)
                inline_decoding(f, n->inputs[j]);
            else if (is_pairwise(j) && !store_costly(f, n->inputs[j], pair_count(n)) &&
                     is_studied(n, j))
                inline_operand(f, n->inputs[j], pair_count(n));
        }
    }
}

static Operand head_operand(Sketch *sketch, Lowering *l, Node *x)
{
    ExprPool *p = &sketch->fusion->exprs;
    const int64_t *dims = x->shape.dims;
    const int lanes = operand_lanes(sketch, dims[3]);
    const Expr *index = index_var(p, VAR_BATCH, dims[0]);

    index = index_join(p, index, dims[1], index_var(p, VAR_ROW, dims[1]));
    index = index_join(p, index, dims[2], index_var(p, VAR_HEAD, dims[2]));
    index = index_join(p, index, dims[3], chunked_index(p, dims[3], lanes));

    const Expr *value = operand_element(sketch, l, sketch->group->head, x, index);
    if (value->kind != EX_MAP || value->fn != FN_DECODE ||
        !uses_tensor_cores(sketch->fusion->options, sketch->group->head))
        return make_operand(p, value, dims[3], lanes);

    Operand codes = make_operand(p, value->operands[0], dims[3], lanes);
    codes.value = value;
    codes.format.code = CODE_E4M3;
    return codes;
}

static const Var score_vars[] = {VAR_BATCH, VAR_HEAD, VAR_ROW, VAR_CHUNK};
static const Var query_vars[COUNT(score_vars)] = {VAR_BATCH, VAR_ROW};

/* The index of an element of `x`, whose axes are these variables. */
static const Expr *index_by(ExprPool *p, const Node *x, const Var *vars)
{
    const Expr *index = index_const(p, 0);

    ASSERT(x->shape.rank <= COUNT(score_vars));
    for (int i = 0; i < x->shape.rank; i++)
        index = index_join(p, index, x->shape.dims[i], index_var(p, vars[i], x->shape.dims[i]));
    return index;
}

static const Expr *score_operand(Sketch *sketch, Lowering *l, int operand)
{
    const Node *n = sketch->group->head;
    Node *x = n->inputs[operand];
    const Expr *element = NULL;

    if (is_studied(n, operand) && x->entry == STATIC && !sketch->fusion->options->unfused)
        element = sketch_diagonals(sketch, x, index_by(&l->fusion->exprs, x, score_vars));
    return element || !x ? element : lower(l, x, index_by(&l->fusion->exprs, x, score_vars));
}

static const Expr *lower_formula(Sketch *sketch, Lowering *l, const Formula *formula)
{
    ExprPool *p = &l->fusion->exprs;
    const Expr *steps[MAX_FORMULA_STEPS], *last = NULL;

    for (int i = 0; formula && i < formula->step_count; i++) {
        const FormulaStep *step = &formula->steps[i];
        const Expr *operands[MAX_ARITY] = {0};

        for (int j = 0; step->kind == FORMULA_MAP && j < fns[step->fn].arity; j++)
            operands[j] = steps[step->operands[j]];
        if (step->kind == FORMULA_ARGUMENT)
            last = expr_cast(p, expr_product(p, DT_F32, index_const(p, 0)), expr_type(step->dtype));
        else if (step->kind == FORMULA_TERM)
            last = score_operand(sketch, l, ATTENTION_TERMS + step->operands[0]);
        else if (step->kind == FORMULA_CONSTANT)
            last = expr_const(p, step->dtype, step->value);
        else if (step->fn == FN_CAST)
            last = expr_cast(p, operands[0], step->dtype);
        else if (step->fn == FN_BITCAST)
            last = expr_bitcast(p, operands[0], formula_operand_type(formula, step), step->dtype);
        else
            last = expr_map(p, step->fn, operands);
        steps[i] = last;
    }
    return last;
}

/* One integer for each batch, or for each query. */
static const Expr *bound_operand(Lowering *l, Node *x, int64_t low, int64_t high)
{
    ExprPool *p = &l->fusion->exprs;

    return x ? clamped_position(p, lower(l, x, index_by(p, x, query_vars)), low, high) : NULL;
}

static void sketch_epilogue(Sketch *sketch, Attention *t)
{
    ExprPool *p = &sketch->fusion->exprs;
    Body *body = &t->epilogue;
    Lowering l = sketch_lowering(sketch, body);

    t->bare_args = sketch->kernel->args.count;
    t->bare_type = facts_of(sketch->fusion, sketch->group->head)->storage;
    body->rows = t->batch * t->queries * t->heads;
    body->lanes = operand_lanes(sketch, t->value_size);
    body->chunks = t->value_size / body->lanes;

    const Expr *element = index_join(p, index_var(p, VAR_ROW, body->rows), t->value_size,
                                     chunked_index(p, t->value_size, body->lanes));
    sketch_stores(sketch, &l, sketch->group->bundles.items[0], element, NULL);
    sketch_finish(sketch, &l);

    const Store *store = body->stores.items;
    t->output = NO_ARG;
    if (body->stores.count != 1 || store->guard || store->index != element)
        return;

    const DType type = sketch->kernel->args.items[store->arg].dtype;
    const Expr *result = expr_product(p, DT_F32, index_var(p, VAR_LANE, body->lanes));
    if (expr_type(type) == DT_F32 &&
        (store->value == result || store->value == expr_cast(p, result, type)))
        t->output = store->arg;
}

void sketch_attention(Sketch *sketch)
{
    Node *n = sketch->group->head, *sinks = n->inputs[ATTENTION_SINKS];
    ExprPool *p = &sketch->fusion->exprs;
    Attention *t = &sketch->kernel->attention;
    Lowering l = sketch_lowering(sketch, NULL);

    sketch->kernel->kind = KERNEL_ATTENTION;
    *t = attention_problem(sketch->fusion->options, n);
    t->q = head_operand(sketch, &l, n->inputs[ATTENTION_Q]);
    t->k = head_operand(sketch, &l, n->inputs[ATTENTION_K]);
    t->v = head_operand(sketch, &l, n->inputs[ATTENTION_V]);
    t->mask = score_operand(sketch, &l, ATTENTION_MASK);
    t->bias = score_operand(sketch, &l, ATTENTION_BIAS);
    t->length = bound_operand(&l, n->inputs[ATTENTION_LENGTH], 0, t->keys);
    t->offset = bound_operand(&l, n->inputs[ATTENTION_OFFSET], -t->queries, t->keys);
    t->first = bound_operand(&l, n->inputs[ATTENTION_FIRST], 0, t->keys);
    t->end = bound_operand(&l, n->inputs[ATTENTION_END], 0, t->keys);
    t->plain = attention_is_plain(n);
    t->sink = sinks && !t->plain ? lower(&l, sinks, index_by(p, sinks, score_vars)) : NULL;
    t->score = lower_formula(sketch, &l, n->attrs.attention.score);
    if (is_long_attention(n))
        find_key_range(p, t);
    sketch_finish(sketch, &l);
    sketch_epilogue(sketch, t);
}
