/* Error bounds for attention. Its terms' errors add in squares, as those of a product do. */
#include "base/system/parallel.h"
#include "driver/check/bounds.h"

enum { QUERY_GRAIN = 32 };

/* Attention, with the errors of q, k and v as it sees them. */
typedef struct {
    const Bounding *bounding;
    double *errors[ATTENTION_V + 1];
} Attending;

/* The error of a score after the formula, given that of the scaled score. */
static double formula_error(const Bounding *b, int64_t pair, double scaled, double error)
{
    const Formula *f = b->node->attrs.attention.score;
    Scalar values[MAX_FORMULA_STEPS];
    double errors[MAX_FORMULA_STEPS], last = error;

    evaluate_attention_score(b->node, b->in, pair, scaled, values);
    for (int i = 0; i < f->step_count; i++) {
        const FormulaStep *step = &f->steps[i];

        last = step->kind == FORMULA_ARGUMENT ? error
               : step->kind == FORMULA_TERM ? b->errors[ATTENTION_TERMS + step->operands[0]][pair].f
               : step->kind == FORMULA_MAP  ? bound_formula_map(f, i, values, errors)
                                            : 0;
        if (step->kind == FORMULA_MAP && dtype_is_float(step->dtype) && isfinite(values[i].f))
            last += bounds_rounding(step->dtype, values[i].f, last);
        errors[i] = last;
    }
    return last;
}

/* The relative error of the weight that a query gives a key, before weights are normalised. */
static double weight_error(const Attending *a, int64_t query, AttentionQuery at, int64_t key)
{
    const Bounding *b = a->bounding;
    const Node *n = b->node;
    const int64_t size = shape_last(n->inputs[ATTENTION_Q]->shape), pair = at.first_score + key;
    const int64_t first_q = query * size, first_k = (at.first_key + key * at.key_step) * size;
    const double summing = bounds_accumulation(n->dtype, size);
    const double unit = bounds_unit(bounds_arithmetic(n->dtype));
    double variance = 0, score = 0;

    for (int64_t i = 0; i < size; i++) {
        const double q = b->in[ATTENTION_Q][first_q + i].f, k = b->in[ATTENTION_K][first_k + i].f;
        const double term = a->errors[ATTENTION_Q][first_q + i] * fabs(k) +
                            a->errors[ATTENTION_K][first_k + i] * fabs(q) + summing * fabs(q * k);

        variance += term * term;
        score += q * k;
    }

    const double scale = n->attrs.attention.scale;
    double error = fabs(scale) * (ROOT_FACTOR * sqrt(variance) + summing * fabs(score));
    if (n->attrs.attention.score)
        error = formula_error(b, pair, scale * score, error);
    if (n->inputs[ATTENTION_BIAS])
        error += b->errors[ATTENTION_BIAS][pair].f + 4 * unit * fabs(b->in[ATTENTION_BIAS][pair].f);
    return expm1(error) + 32 * unit;
}

/* The relative error of the sink's weight, and so at most that which it gives the result. */
static double sink_error(const Bounding *b, AttentionQuery at)
{
    const int64_t i = at.batch * b->node->shape.dims[2] + at.head;

    if (!b->node->inputs[ATTENTION_SINKS] || isinf(b->in[ATTENTION_SINKS][i].f))
        return 0;
    return expm1(b->errors[ATTENTION_SINKS][i].f) +
           8 * (1 + fabs(b->in[ATTENTION_SINKS][i].f)) * bounds_unit(DT_F32);
}

static void bound_query(const Attending *a, int64_t query, double *weights)
{
    const Bounding *b = a->bounding;
    const int64_t size = shape_last(b->node->shape);
    const int64_t keys = evaluate_attention_weights(b->node, b->in, query, weights);
    const AttentionQuery at = attention_query(b->node, query);
    const DType held =
        dtype_is_half(b->method.operand_type) ? b->method.operand_type : b->node->dtype;
    const double common = bounds_unit(held) + bounds_accumulation(b->node->dtype, keys);
    const Scalar *out = b->out + query * size;
    Scalar *bound = b->bound + query * size;

    for (int64_t key = 0; key < keys; key++) {
        const int64_t first = (at.first_key + key * at.key_step) * size;
        const double weight = weights[key];

        if (weight == 0)
            continue;

        const double shift = weight * weight_error(a, query, at, key);
        const double rounding =
            weight * common + bounds_underflow(b->method.f16_range ? DT_F16 : held);
        for (int64_t i = 0; i < size; i++) {
            const double v = b->in[ATTENTION_V][first + i].f;
            const double term = shift * fabs(v - out[i].f) + rounding * fabs(v) +
                                weight * a->errors[ATTENTION_V][first + i];

            bound[i].f += term * term;
        }
    }
    for (int64_t i = 0; i < size; i++)
        bound[i].f =
            ROOT_FACTOR * sqrt(bound[i].f) + (2 * common + sink_error(b, at)) * fabs(out[i].f);
}

static void bound_queries(void *context, int64_t first, int64_t end)
{
    const Attending *a = context;
    Arena *scratch = arena_create();
    double *weights =
        arena_array(scratch, double, a->bounding->node->inputs[ATTENTION_K]->shape.dims[1]);

    for (int64_t query = first; query < end; query++)
        bound_query(a, query, weights);
    arena_free(scratch);
}

void bound_attention(Bounding *b)
{
    Attending a = {.bounding = b};

    for (int operand = ATTENTION_Q; operand <= ATTENTION_V; operand++) {
        const int64_t count = node_count(b->node->inputs[operand]);

        a.errors[operand] = arena_array(b->arena, double, count);
        for (int64_t i = 0; i < count; i++)
            a.errors[operand][i] = bounds_operand(b, operand, i);
    }
    parallel_for(node_count(b->node) / shape_last(b->node->shape), QUERY_GRAIN, bound_queries, &a);
}
