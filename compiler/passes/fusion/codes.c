/* Operands that lie in memory as codes: an element of a quantized weight, as an expression of its
 * packed parts; and both operands of a product that multiplies their codes. */
#include "passes/fusion/fusion.h"

static const Expr *word_constant(ExprPool *p, int64_t value)
{
    return expr_const(p, DT_U32, (Scalar){.i = value});
}

/* See OP_PACK. */
static const Expr *code_in_word(ExprPool *p, const Expr *word, const Expr *column, int bits)
{
    const Expr *pair = index_affine(p, index_div(p, index_mod(p, column, 32 / bits), 2), bits, 0);
    const Expr *shift = expr_index(p, index_join(p, index_mod(p, column, 2), 16, pair), DT_I32);

    return expr_binary(p, FN_AND, expr_binary(p, FN_SHR, word, expr_cast(p, shift, DT_U32)),
                       word_constant(p, (1 << bits) - 1));
}

/* With its sign moved up by one place, a code is the top of an f16 that is 256 times smaller.
 * FN_DECODE takes more instructions, to give the NaN that no packed weight holds. */
static const Expr *e4m3_number(ExprPool *p, const Expr *code)
{
    const Expr *sign = expr_binary(p, FN_AND, code, word_constant(p, 0x80));
    const Expr *bits =
        expr_binary(p, FN_SHL, expr_binary(p, FN_ADD, code, sign), word_constant(p, 7));

    return expr_binary(p, FN_MUL, expr_bitcast(p, expr_cast(p, bits, DT_U16), DT_U16, DT_F16),
                       expr_const(p, DT_F32, (Scalar){.f = 256}));
}

bool is_packed_as_bytes(const Fusion *f, const Quantized *q)
{
    return q->rounds && target_takes_codes(&f->options->target);
}

static const Expr *weight_byte(Sketch *sketch, const Quantized *q, const Expr *matrix,
                               const Expr *row, const Expr *column)
{
    Node *bytes = build_pack_bytes(sketch->fusion->graph, q->parts[0], q->e4m3);

    return sketch_matrix(sketch, bytes, bytes->dtype, matrix, row, column);
}

static const Expr *decoded_byte(Sketch *sketch, const Quantized *q, const Expr *matrix,
                                const Expr *row, const Expr *column, WeightLayout *arguments)
{
    ExprPool *p = &sketch->fusion->exprs;
    const Expr *code = weight_byte(sketch, q, matrix, row, column);
    const Expr *scale =
        sketch_matrix(sketch, q->parts[1], DT_F32, matrix, row, index_div(p, column, q->group));

    arguments->codes = code->arg;
    arguments->scales = scale->arg;
    return expr_binary(p, FN_MUL, expr_map(p, FN_DECODE, &code), scale);
}

static const Expr *decoded_word(Sketch *sketch, const Quantized *q, const Expr *matrix,
                                const Expr *row, const Expr *column, WeightLayout *arguments)
{
    Graph *g = sketch->fusion->graph;
    ExprPool *p = &sketch->fusion->exprs;
    Node *words = build_pack(g, pad_to_multiple(g, q->parts[0], 32 / q->bits), q->bits, q->e4m3);
    const Expr *group = index_div(p, column, q->group);
    const Expr *word =
        sketch_matrix(sketch, words, DT_U32, matrix, row, index_div(p, column, 32 / q->bits));
    const Expr *scale = sketch_matrix(sketch, q->parts[1], DT_F32, matrix, row, group);

    arguments->codes = word->arg;
    arguments->scales = scale->arg;
    if (q->e4m3)
        return expr_binary(p, FN_MUL, e4m3_number(p, code_in_word(p, word, column, q->bits)),
                           scale);

    const Expr *zero = q->parts[2] ? sketch_matrix(sketch, q->parts[2], DT_F32, matrix, row, group)
                                   : expr_const(p, DT_F32, (Scalar){.f = 1 << (q->bits - 1)});
    const Expr *code = expr_cast(p, code_in_word(p, word, column, q->bits), DT_F32);

    arguments->zeros = q->parts[2] ? zero->arg : NO_ARG;
    return expr_binary(p, FN_MUL, expr_binary(p, FN_SUB, code, zero), scale);
}

const Expr *sketch_decoded(Sketch *sketch, const Quantized *q, const Expr *matrix, const Expr *row,
                           const Expr *column, WeightLayout *arguments)
{
    return (is_packed_as_bytes(sketch->fusion, q) ? decoded_byte : decoded_word)(
        sketch, q, matrix, row, column, arguments);
}

const Expr *sketch_table(Sketch *sketch, Node *table, const Expr *index)
{
    Graph *g = sketch->fusion->graph;
    ExprPool *p = &sketch->fusion->exprs;
    const int64_t width = shape_last(table->shape);
    const Quantized q =
        quantized_parts(g, build_reshape(g, table, SHAPE(1, node_count(table) / width, width)));

    return sketch_decoded(sketch, &q, index_const(p, 0), index_div(p, index, width),
                          index_mod(p, index, width), &(WeightLayout){0});
}

/* ---- Products of codes. ---- */

void find_encoded_inputs(Fusion *f)
{
    for (int i = 0; i < f->graph->nodes.count; i++) {
        const Node *n = f->graph->nodes.items[i];
        const Encoded a = is_product(n) ? encoded_input(n) : (Encoded){0};

        if (!a.codes)
            continue;
        for (const Node *x = n->inputs[0]; x != a.codes; x = x->inputs[0])
            facts_of(f, x)->inlined = true;
        if (without_views(a.scales)->op == OP_GATHER) /* of each expert's */
            facts_of(f, without_views(a.scales))->inlined = true;
    }
}

/* `code` is a load. Any scale is given twice: by its element's chunk, and as Format has it. */
static Operand coded_operand(Sketch *sketch, const Expr *code, int lanes, const Expr *scale,
                             const Expr *group_scale)
{
    ExprPool *p = &sketch->fusion->exprs;
    Operand x = make_operand(p, code, sketch->kernel->product.k, lanes);

    x.format = (Format){code->dtype == DT_U8 ? CODE_E4M3 : CODE_I8, group_scale};
    x.value = expr_map(p, FN_DECODE, &code);
    if (scale)
        x.value = expr_binary(p, FN_MUL, x.value, scale);
    return x;
}

static bool input_has_groups(const Encoded *a)
{
    const Node *scales = without_reshape(a->scales);

    return scales != a->scales && shape_last(scales->shape) == SCALE_GROUP &&
           shape_last(a->scales->shape) > SCALE_GROUP;
}

void sketch_codes(Sketch *sketch, Lowering *l, const Quantized *w)
{
    ExprPool *p = &sketch->fusion->exprs;
    Product *product = &sketch->kernel->product;
    const Encoded a = encoded_input(sketch->group->head);
    const int lanes = operand_lanes(sketch, product->k);
    const Expr *column = chunked_index(p, product->k, lanes);
    const Expr *group = index_var(p, VAR_CHUNK, ceil_div(product->k, SCALE_GROUP));
    const Expr *a_row = index_join(p, index_var(p, VAR_BATCH, product->batch), product->m,
                                   index_var(p, VAR_ROW, product->m));
    const Expr *b_row = index_var(p, VAR_ROW, product->n);
    const Expr *places[] = {column, index_affine(p, group, SCALE_GROUP, 0)};
    const Expr *a_scales[2] = {0}, *b_scales[2] = {0};

    for (int i = 0; i < COUNT(places); i++) {
        if (input_has_groups(&a))
            a_scales[i] = lower(l, a.scales, index_join(p, a_row, product->k, places[i]));
        if (shape_last(w->parts[1]->shape) > 1)
            b_scales[i] = sketch_matrix(sketch, w->parts[1], DT_F32, product->b_matrix, b_row,
                                        index_div(p, places[i], SCALE_GROUP));
    }
    product->a = coded_operand(sketch, lower(l, a.codes, index_join(p, a_row, product->k, column)),
                               lanes, a_scales[0], a_scales[1]);
    product->b = coded_operand(sketch, weight_byte(sketch, w, product->b_matrix, b_row, column),
                               lanes, b_scales[0], b_scales[1]);
    product->layout.codes = product->b.arg;
    product->layout.scales = b_scales[0] ? b_scales[0]->arg : NO_ARG;
    product->fast_sums = sketch->fusion->options->target.fast_sums && w->e4m3 &&
                         !product_has_slab_scales(product) && product->k <= LONGEST_FAST_SUM;
}

const Expr *scaled_sum(Sketch *sketch, Lowering *l, const ColumnSource *source, const Expr *sum)
{
    Fusion *f = sketch->fusion;
    ExprPool *p = &f->exprs;
    const Product *product = &sketch->kernel->product;
    const int64_t length = sketch->bundle->length;
    const Expr *row = index_var(p, VAR_ROW, product->batch * product->m);

    if (!product->b.format.scale) {
        const Expr *matrix = chosen_matrix(l, matrices_of(f->graph, source->product),
                                           index_div(p, row, product->m), false);
        const int arg = sketch_weight(sketch, source_rows(f->graph, source, length, 1), DT_F32);
        const Expr *index = index_join(p, matrix, length, chunked_index(p, length, l->body->lanes));

        sum = expr_binary(p, FN_MUL, sum, expr_load(p, arg, DT_F32, index));
    }
    if (product->a.format.scale)
        return sum;
    return expr_binary(
        p, FN_MUL, sum,
        lower(l, encoded_input(source->product).scales, index_affine(p, row, product->k, 0)));
}
