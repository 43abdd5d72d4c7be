/* Checking each command against the reference, evaluated on the inputs that it really got. So one
 * kernel's error is never blamed on the next, and tolerances need not grow with depth. */
#include "base/system/parallel.h"
#include "base/system/progress.h"
#include "driver/check/common.h"
#include "target/cpu/cpu.h"

#include <string.h>

/* Bounds are of first order, and a kernel may do its arithmetic in another order. */
#define MARGIN 2.0

typedef struct {
    const Call *call;
    const Command *command;
    Arena *arena;
    Tensor *before;   /* for each binding; without data unless it is read */
    bool unquantized; /* evaluate with the weights as they were before quantization */
} Step;

static const Node *under_reshape(const Node *n)
{
    return n->op == OP_RESHAPE ? n->inputs[0] : n;
}

/* A value and a reshape of it may both be stored, and in different types. */
static const Tensor *value_read(const Step *s, const Node *n)
{
    const Tensor *reshaped = NULL;

    for (int i = 0; i < s->command->kernel->args.count; i++) {
        const Node *held = s->before[i].data ? s->command->bindings[i].before : NULL;

        if (held == n)
            return &s->before[i];
        if (held && under_reshape(held) == n)
            reshaped = &s->before[i];
    }
    return reshaped;
}

/* The weight that `n` stands for, if it was quantized while compiling. */
static Node *original_of(const Node *n)
{
    if (n->op != OP_DEQUANTIZE || n->inputs[0]->op != OP_CODES)
        return NULL;
    return n->inputs[0]->inputs[0];
}

static bool is_read_or_quantized(void *context, const Node *n)
{
    return value_read(context, n) || original_of(n);
}

static bool supplies(void *context, const Node *n)
{
    const Step *s = context;

    if (s->unquantized)
        return is_read_or_quantized(context, n);
    return value_read(s, n) || (n->entry == STATIC && n->from_weight);
}

/* The 16-bit type in which the command's weights may be stored, or DT_NONE. */
static DType narrow_weights(const Command *command)
{
    for (int i = 0; i < command->kernel->args.count; i++) {
        const Buffer *b = command->bindings[i].buffer;

        if (b->kind == BUFFER_WEIGHT && dtype_is_half(b->dtype))
            return b->dtype;
    }
    return DT_NONE;
}

typedef struct {
    DType stored;
    const Scalar *values;
    Scalar *bounds;
} Narrowing;

static void bound_narrowing(void *context, int64_t first, int64_t end)
{
    const Narrowing *w = context;

    for (int64_t i = first; i < end; i++) {
        const double value = w->values[i].f;
        const bool saturates = w->stored == DT_F16 && value <= MASK_LEVEL && isfinite(value);

        w->bounds[i].f = saturates ? -value : bounds_rounding(w->stored, value, 0);
    }
}

/* The graph does not show that weights are rounded for storage, or that masks saturate. */
static void bound_weight(const Step *s, const Node *n, Scalar *value)
{
    Narrowing narrowing = {narrow_weights(s->command), value, value + node_count(n)};
    const Kernel *k = s->command->kernel;
    const bool dequantizes =
        k->kind == KERNEL_PRODUCT && (k->product.layout.bits || product_has_codes(&k->product));

    if (narrowing.stored && n->dtype == DT_F32)
        parallel_for(node_count(n), RECIPE_PIECE, bound_narrowing, &narrowing);
    /* Nor that a kernel may use dequantized weights without rounding them to their type. */
    for (int64_t i = 0; dequantizes && dtype_is_half(n->dtype) && i < node_count(n); i++)
        narrowing.bounds[i].f = bounds_unit(n->dtype) * fabs(value[i].f);
}

static void load(void *context, const Node *n, Scalar *value)
{
    const Step *s = context;
    const Tensor *read = value_read(s, n);

    if (read)
        check_widen(*read, n->dtype, value);
    else if (s->unquantized)
        check_load_given(s->call, original_of(n) ? original_of(n) : n, value);
    else /* a weight; or the kernel has no use for it, or the comparison will tell */
        check_load_given(s->call, n, value);
    /* A scatter into a weight reads an exact copy of it, and may read a rounded one as well. */
    if (n->entry == STATIC && !s->unquantized)
        bound_weight(s, n, value);
}

static bool step_with_bounds(void *context, const Node *n, const Scalar *const *operands,
                             Scalar *result)
{
    const Kernel *k = ((const Step *)context)->command->kernel;
    const bool tf32 = kernel_takes_tf32(k); /* which has the digits of f16 */
    Method method = {.operand_type = tf32 ? DT_F16 : kernel_operand_type(k),
                     .reach = cpu_error_reach(k->solutions[0]),
                     .f16_range = k->kind == KERNEL_ATTENTION && k->attention.v.format.code &&
                                  dtype_is_half(k->attention.dtype)};

    if (k->kind == KERNEL_PRODUCT && k->product.a.format.code == CODE_E4M3)
        method.e4m3_terms = product_promotes(&k->product) ? SCALE_GROUP : k->product.k;
    return bounds_step(n, operands, method, result);
}

static const char *describe_command(const Step *s)
{
    return arena_format(s->arena, "kernel %s (command %d of '%s': %s)", s->command->kernel->name,
                        s->command->id, s->call->routine->entry->name,
                        kernel_summary(s->arena, s->command->kernel));
}

static const char *coordinates_text(Arena *a, Shape shape, int64_t index)
{
    for (int i = shape.rank - 1; i >= 0; i--) {
        const int64_t size = shape.dims[i];

        shape.dims[i] = index % size;
        index /= size;
    }
    return shape_text(a, shape);
}

typedef struct {
    double distance, tolerance;
} Deviation;

/* Of an element in a buffer of type `stored`, from that of a node of type `t`. */
static Deviation deviation_of(DType t, DType stored, Scalar actual, Scalar expected, double bound)
{
    if (!dtype_is_float(t)) {
        const double gap = scalar_number(t, actual) - scalar_number(t, expected);

        return (Deviation){actual.i == expected.i ? 0 : fmax(1, fabs(gap)), bound};
    }

    const double storing = stored == t ? 0 : bounds_rounding(stored, expected.f, bound);
    Deviation d = {bounds_distance(actual.f, expected.f), MARGIN * (bound + storing)};

    /* An overflow is right if a value within the tolerance overflows. */
    if (isinf(actual.f) &&
        scalar_of(stored, expected.f + copysign(d.tolerance, actual.f)).f == actual.f)
        d.distance = 0;
    return d;
}

static int64_t value_of_count(const Step *s, Node *count)
{
    Evaluator e = {.supplies = supplies, .load = load, .context = (void *)s};
    Scalar *value;

    evaluate(s->arena, &e, &count, 1, &value);
    return value->i;
}

/* Elements that nothing needs may hold anything, so they are made to agree. */
static void pass_over_unneeded(const Step *s, const Binding *binding, Scalar *actual,
                               Scalar *expected)
{
    const Demand *d = binding->needed;
    int64_t needed = 0;

    for (int i = 0; d && i < d->reach_count; i++) {
        const Reach *r = &d->reaches[i];

        needed = max64(needed, reach_evaluate(r, value_of_count(s, r->count), d->period));
    }
    for (int64_t i = 0, count = node_count(binding->after); d && i < count; i++)
        if (i % d->period >= needed)
            actual[i] = expected[i] = expected[count + i] = (Scalar){0};
}

/* The reference rounds only at a cast, which is how an operand that is kept in f32 is narrowed. */
static void find_overflow(const Step *s, const Binding *binding, const Scalar *actual,
                          const Scalar *expected)
{
    const Node *n = binding->after;
    const bool converts = node_is_map(n, FN_CAST) && binding->buffer->dtype == DT_F16;
    Overflow *first = &s->call->checker->overflow;

    if (s->call->checker->compilation->options.storage != DT_F16 || !dtype_is_float(n->dtype))
        return;
    for (int64_t i = 0; !first->what && i < node_count(n); i++) {
        if (isfinite(actual[i].f) || (!isfinite(expected[i].f) && !converts))
            continue;
        first->loc = n->loc ? n->loc : s->command->loc;
        first->what = arena_format(s->call->arena,
                                   binding->buffer->dtype != DT_F16 ? "the input of '%s'" : "'%s'",
                                   binding->buffer->name);
        if (binding->buffer->dtype == DT_F16 && isfinite(expected[i].f))
            first->what =
                arena_format(s->call->arena, "%s, which reaches %.3g,", first->what, expected[i].f);
    }
}

void check_blame_overflow(const Call *call)
{
    if (call->checker->overflow.what)
        fail_at(call->checker->overflow.loc,
                "%s overflows the range of f16, which spoils the results against the model as "
                "written; keep it wide with f32(...) until a cast(..., dtype), or use --dtype bf16",
                call->checker->overflow.what);
}

static void compare(const Step *s, const Binding *binding, Scalar *expected)
{
    const Node *n = binding->after;
    const DType stored = binding->buffer->dtype;
    const int64_t count = node_count(n);
    Tally *tally = &s->call->checker->tallies[s->command->kernel->id];
    Scalar *actual = arena_array(s->arena, Scalar, count);
    int64_t wrong = 0, first = 0;

    check_widen(instance_read(s->arena, s->call->checker->instance, binding->buffer), n->dtype,
                actual);
    pass_over_unneeded(s, binding, actual, expected);
    find_overflow(s, binding, actual, expected);
    for (int64_t i = 0; i < count; i++) {
        const Deviation d =
            deviation_of(n->dtype, stored, actual[i], expected[i], expected[count + i].f);

        if (d.distance > d.tolerance)
            first = wrong++ ? first : i;
        else if (d.distance > 0 && !dtype_is_float(n->dtype))
            tally->ties++;
        else if (isinf(d.tolerance))
            tally->unbounded++;
        else if (d.distance > 0)
            tally->used = fmax(tally->used, d.distance / d.tolerance);
    }
    tally->elements += count;
    if (wrong && !isfinite(scalar_number(n->dtype, actual[first])))
        check_blame_overflow(s->call);
    if (wrong)
        fail_at(s->command->loc,
                "%s is wrong in %" PRId64 " of %" PRId64
                " elements of '%s': at %s it gave %s, not %s (tolerance %.3g)",
                describe_command(s), wrong, count, binding->buffer->name,
                coordinates_text(s->arena, n->shape, first),
                scalar_text(s->arena, n->dtype, actual[first]),
                scalar_text(s->arena, n->dtype, expected[first]),
                deviation_of(n->dtype, stored, actual[first], expected[first],
                             expected[count + first].f)
                    .tolerance);
}

static double weight_error(const Step *s, Node *quantized)
{
    Arena *a = arena_create();
    Scalar *after = arena_array(a, Scalar, node_count(quantized));
    Scalar *before = arena_array(a, Scalar, node_count(quantized));

    check_load_given(s->call, quantized, after);
    check_load_given(s->call, original_of(quantized), before);

    const double error = check_relative_error(DT_F32, after, before, node_count(quantized));
    arena_free(a);
    return error;
}

static bool snaps(const Node *n)
{
    return n->op == OP_MAP && fn_snaps(n->attrs.fn);
}

/* The greatest error of the values that the command rounds to 8 bits. */
static double value_error(Step *s, NodeList used)
{
    double error = -1;

    for (int i = 0; i < used.count; i++) {
        Node *n = used.items[i];

        if (n->op != OP_MAP || !fn_rounds_to_codes(n->attrs.fn) || value_read(s, n))
            continue;

        Evaluator e = {.supplies = supplies, .load = load, .extra_planes = 1, .context = s};
        Scalar *values[3];
        evaluate(s->arena, &e, (Node *[]){n, n->inputs[0], n->inputs[1]}, 3, values);
        for (int64_t j = 0; j < node_count(n); j++) {
            if (fn_encodes(n->attrs.fn))
                values[0][j].f =
                    fn_apply(FN_DECODE, n->dtype, DT_F32, &values[0][j]).f * values[2][j].f;
            if (!isfinite(values[0][j].f) || !isfinite(values[1][j].f)) /* unneeded, or a fault */
                values[0][j].f = values[1][j].f = 0;
        }
        error = fmax(error, check_relative_error(DT_F32, values[0], values[1], node_count(n)));
    }
    return error;
}

static bool step_without_snaps(void *context, const Node *n, const Scalar *const *operands,
                               Scalar *result)
{
    (void)context;
    if (!snaps(n))
        return evaluate_node(n, operands, result);
    memcpy(result, operands[0], (size_t)node_count(n) * sizeof *result);
    return true;
}

/* Against the same command with nothing quantized. Codes are no measure of it. */
static double result_error(Step *s, NodeList results, Scalar *const *quantized)
{
    Evaluator e = {.supplies = supplies, .load = load, .step = step_without_snaps, .context = s};
    Scalar **exact = arena_array(s->arena, Scalar *, results.count);
    double error = -1;

    s->unquantized = true;
    evaluate(s->arena, &e, results.items, results.count, exact);
    for (int i = 0; i < results.count; i++)
        if (dtype_bytes(results.items[i]->dtype) > 1)
            error = fmax(error, check_relative_error(results.items[i]->dtype, quantized[i],
                                                     exact[i], node_count(results.items[i])));
    return error;
}

static void measure_quantization(Step *s, NodeList results, Scalar *const *quantized)
{
    const NodeList used =
        graph_closure(s->arena, results.items, results.count, is_read_or_quantized, s);
    Checker *checker = s->call->checker;
    QuantCost cost = {s->call->routine->entry, NULL, 0, -1, value_error(s, used), -1};

    for (int i = 0; i < used.count; i++)
        if (original_of(used.items[i])) {
            const Weight *w = node_first_weight(used.items[i]);

            if (!cost.weight_count++)
                cost.name = w ? w->path : "a constant";
            cost.weight_error = fmax(cost.weight_error, weight_error(s, used.items[i]));
        }
    if (cost.name)
        cost.result_error = result_error(s, results, quantized);
    else if (cost.value_error >= 0)
        cost.name = loc_text(checker->compilation->arena, s->command->loc);
    if (cost.name)
        list_push(checker->compilation->arena, &checker->costs, cost);
}

static void check_command(const Call *call, const Command *command, bool costs)
{
    const Instance *in = call->checker->instance;
    const int count = command->kernel->args.count;
    Arena *a = arena_create();
    Step s = {call, command, a, arena_array(a, Tensor, count), false};
    NodeList results = {0};

    for (int i = 0; i < count; i++) {
        const Binding *binding = &command->bindings[i];

        if (binding->before && binding->buffer->kind != BUFFER_WEIGHT)
            s.before[i] = instance_read(a, in, binding->buffer);
        if (binding->after)
            list_push(a, &results, binding->after);
    }

    const ingot_status status = in->step(in->model, call->entry, command->id);
    if (status != INGOT_OK && (status != INGOT_FAULT || !command->kernel->watches))
        fail_at(command->loc, "%s failed on inputs that the reference accepts: %s",
                describe_command(&s), in->error(in->model));

    Evaluator e = {.supplies = supplies,
                   .load = load,
                   .step = step_with_bounds,
                   .extra_planes = 1,
                   .context = &s};
    Scalar **expected = arena_array(a, Scalar *, results.count);

    if (command_is_collective(command))
        expected[0] = check_expect_collective(call, a, command->bindings[1].after, s.before[0]);
    else
        evaluate(a, &e, results.items, results.count, expected);
    for (int i = 0, result = 0; i < count; i++)
        if (command->bindings[i].after)
            compare(&s, &command->bindings[i], expected[result++]);
    if (costs && !command_is_collective(command))
        measure_quantization(&s, results, expected);
    arena_free(a);
}

void check_commands(const Call *call, bool costs)
{
    const Routine *routine = call->routine;
    Progress *progress = progress_start("checking kernels", routine->commands.count);

    call->checker->overflow = (Overflow){0};
    for (int i = 0; i < routine->inputs.count; i++)
        instance_write(call->checker->instance, routine->inputs.items[i], call->inputs[i].data);
    for (int i = 0; i < routine->commands.count; i++) {
        const Command *command = routine->commands.items[i];
        Tally *tally = &call->checker->tallies[command->kernel->id];

        if (!tally->runs++)
            tally->loc = command->loc;
        check_command(call, command, costs);
        progress_advance(progress, 1);
    }
    progress_finish(progress);
}
