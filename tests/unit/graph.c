/* The builders' simplifications and refusals, rewriting, and einsum against its definition. */
#include "graph_test.h"

static Graph *g;

static void start(void)
{
    g = graph_create(g->arena);
    build_entry(g, "main");
}

static Node *input(DType t, Shape shape)
{
    return build_input(g, 0, arena_format(g->arena, "x%d", g->entries.items[0].inputs.count), t,
                       shape);
}

static void test_simplification(void)
{
    Node *x = input(DT_F32, SHAPE(2, 1, 6)), *two = build_number(g, DT_F32, 2);
    Node *huge = build_broadcast(g, two, SHAPE(1 << 20, 1 << 20));

    ASSERT(build_binary(g, FN_ADD, x, two) == build_binary(g, FN_ADD, x, two));
    ASSERT(build_reshape(g, build_reshape(g, x, SHAPE(3, 4)), x->shape) == x);
    ASSERT(build_move_axis(g, build_move_axis(g, x, 0, 2), 2, 0) == x);
    ASSERT(build_move_axis(g, x, 1, 0)->op == OP_RESHAPE);
    ASSERT(build_slice(g, build_slice(g, x, 2, 5, 6, -1), 2, 5, 6, -1) == x);
    ASSERT(build_binary(g, FN_MUL, huge, huge) == build_fill(g, DT_F32, huge->shape, (Scalar){4}));

    Node *empty = build_slice(g, x, 2, 0, 0, 1), *most = build_reduce(g, FN_MAX, empty, -1);
    ASSERT(empty->op == OP_FILL && most->op == OP_FILL && most->attrs.value.f == -INFINITY);
    ASSERT(build_concat(g, (Node *[]){empty, x, empty}, 3, 2) == x);
    ASSERT(build_contract(g, empty, empty) == build_fill(g, DT_F32, SHAPE(2, 1, 1), (Scalar){0}));
}

static void test_refusals(void)
{
    Node *x = input(DT_F32, SHAPE(2, 3)), *y = input(DT_F32, SHAPE(4));
    Node *i = input(DT_I32, SHAPE(3));

    REFUSED(build_binary(g, FN_ADD, x, y), "[2, 3] and [4] do not broadcast");
    REFUSED(build_binary(g, FN_ADD, x, i), "f32[2, 3] and i32[3]");
    REFUSED(build_unary(g, FN_EXP, i), "exp needs floats");
    REFUSED(build_reshape(g, x, SHAPE(7)), "cannot reshape");
    REFUSED(build_reduce(g, FN_ADD, x, -3), "no axis -3");
    REFUSED(build_slice(g, x, 1, 1, 2, 2), "not all within");
    REFUSED(build_slice(g, x, 1, 1, 3, INT64_MAX), "does not fit");
    REFUSED(build_broadcast(g, y, SHAPE(INT64_C(1) << 39, 4)), "2^40");
    REFUSED(build_gather(g, x, &y, 1, true), "needs integers");
    REFUSED(build_sort(g, x, 0, 3, false), "cannot keep 3 of 2");
    REFUSED(build_einsum(g, "ij,j", (Node *[]){x, y}, 2), "'j' is 3, but 4");
    REFUSED(build_einsum(g, "ij->k", &x, 1), "in no operand");
    REFUSED(build_einsum(g, "ij", (Node *[]){x, y}, 2), "more operands than terms");
    REFUSED(build_einsum(g, "i", &x, 1), "1 indices for f32[2, 3]");
    REFUSED(build_output(g, build_entry(g, "other"), "y", x), "cannot be used in entry 'other'");
}

static void test_guarded_scatter_stays_a_scatter(void)
{
    Node *cache = build_state_read(g, 0, build_state(g, "cache", DT_F32, SHAPE(3, 8)));
    Node *guard = input(DT_BOOL, (Shape){0}), *at = input(DT_I32, SHAPE(2));
    Node *scatter = build_scatter(g, build_move_axis(g, cache, 1, 0), input(DT_F32, SHAPE(2, 3)),
                                  NULL, &at, 1, (ScatterMode){.replaces = true});
    Node *guarded = build_guarded(g, guard, build_move_axis(g, scatter, 0, 1), cache);

    ASSERT(guarded->inputs[0]->op == OP_SCATTER && guarded->inputs[0]->inputs[SCATTER_MASK]);
    ASSERT(node_is_map(build_guarded(g, guard, build_reshape(g, scatter, cache->shape), cache),
                       FN_SELECT));
}

static Node *neg_to_abs(Graph *graph, void *context, const Node *old, Node *n)
{
    (void)context;
    ASSERT(graph->loc == old->loc);
    return node_is_map(n, FN_NEG) ? build_unary(graph, FN_ABS, n->inputs[0]) : n;
}

static void test_rewrite_of_a_long_chain(void)
{
    enum { LENGTH = 100000 };
    const Loc loc = {.line = 7};
    Node *x = input(DT_F32, SHAPE(2));

    g->loc = &loc;
    for (int i = 0; i < LENGTH; i++)
        x = build_unary(g, FN_NEG, x);
    x->name = "last";
    build_output(g, 0, "y", x);
    build_output(g, 0, "one", build_number(g, DT_I32, 1));
    g->loc = NULL;
    graph_rewrite(g, neg_to_abs, NULL);
    graph_verify(g, "a test");

    x = g->roots.items[0]->inputs[0];
    ASSERT(node_is_map(x, FN_ABS) && x->loc == &loc && strcmp(x->name, "last") == 0);
    ASSERT(g->nodes.count == LENGTH + 4 && g->roots.items[1]->entry == 0);
}

static void test_dump(void)
{
    Writer w = {.arena = g->arena};
    Node *gain = build_weight(g, "gain", DT_F32, SHAPE(3), INIT_ONES);

    build_output(
        g, 0, "y",
        build_reduce(g, FN_MAX, build_binary(g, FN_MUL, input(DT_F32, SHAPE(3)), gain), 0));
    graph_dump(&w, g);
    ASSERT(strcmp(writer_text(&w), "static {\n"
                                   "    %0: f32[3] = weight \"gain\"\n"
                                   "}\n"
                                   "entry main {\n"
                                   "    %1: f32[3] = input \"x0\"\n"
                                   "    %2: f32[3] = mul %1 %0\n"
                                   "    %3: f32[1] = reduce max %2 axis=0\n"
                                   "    output %3 \"y\"\n"
                                   "}\n") == 0);
}

static void test_weights_go_second(void)
{
    Node *x = input(DT_F32, SHAPE(2, 5, 4));
    Node *w = build_weight(g, "w", DT_F32, SHAPE(3, 4), INIT_AUTO);
    Node *y = build_einsum(g, "...nk,...mk->...mn", (Node *[]){w, x}, 2), *product = y->inputs[0];

    ASSERT(y->op == OP_RESHAPE && shape_equal(y->shape, SHAPE(2, 5, 3)));
    ASSERT(shape_equal(product->shape, SHAPE(1, 10, 3)) && product->inputs[1]->entry == STATIC);
}

enum { INDICES = 4, MOST_TERMS = 3 };

/* Where the indices' coordinates fall in a tensor that `term` describes. */
static int64_t offset_in(const char *term, Shape shape, const int64_t *coordinates)
{
    int64_t offset = 0;

    for (int i = 0; term[i]; i++)
        offset = offset * shape.dims[i] + coordinates[term[i] - 'a'];
    return offset;
}

static void test_random_einsum(void)
{
    const int count = 1 + (int)pick(MOST_TERMS);
    char terms[MOST_TERMS][INDICES + 1] = {0}, output[INDICES + 1] = {0};
    int64_t sizes[INDICES] = {1, 1, 1, 1}, at[INDICES];
    bool used[INDICES] = {0};
    Writer equation = {.arena = g->arena};
    Node *operands[MOST_TERMS];
    const double *values[MOST_TERMS];

    for (int t = 0; t < count; t++) {
        Shape shape = {.rank = (int)pick(INDICES + 1)};

        for (int i = 0; i < shape.rank; i++) {
            const int64_t index = pick(INDICES);

            sizes[index] = used[index] ? sizes[index] : pick(20) ? 1 + pick(5) : 0;
            used[index] = true;
            terms[t][i] = (char)('a' + index);
            shape.dims[i] = sizes[index];
        }
        operands[t] = small_numbers(g, count == 2 ? DT_F32 : DT_I32, shape);
        values[t] = values_of(g, operands[t]);
        emit(&equation, "%s%s", t ? "," : "", terms[t]);
    }
    for (int i = 0, length = 0; i < INDICES; i++) {
        const int64_t index = pick(INDICES);

        if (used[index] && !strchr(output, 'a' + (int)index))
            output[length++] = (char)('a' + index);
    }
    emit(&equation, "->%s", output);

    Node *result = build_einsum(g, writer_text(&equation), operands, count);
    double *expected = arena_array(g->arena, double, node_count(result));
    for (int64_t point = 0; point < sizes[0] * sizes[1] * sizes[2] * sizes[3]; point++) {
        double product = 1;

        for (int64_t i = 0, rest = point; i < INDICES; rest /= sizes[i++])
            at[i] = rest % sizes[i];
        for (int t = 0; t < count; t++)
            product *= values[t][offset_in(terms[t], operands[t]->shape, at)];
        expected[offset_in(output, result->shape, at)] += product;
    }

    const double *actual = values_of(g, result);
    for (int64_t i = 0; i < node_count(result); i++)
        if (actual[i] != expected[i])
            BUG("einsum %s is wrong", writer_text(&equation));
}

int main(void)
{
    void (*const tests[])(void) = {
        test_simplification,          test_refusals, test_guarded_scatter_stays_a_scatter,
        test_rewrite_of_a_long_chain, test_dump,     test_weights_go_second};

    g = graph_create(arena_create());
    for (int i = 0; i < COUNT(tests); i++) {
        start();
        tests[i]();
    }
    for (int i = 0; i < 2000; i++)
        test_random_einsum();
    arena_free(g->arena);
    return 0;
}
