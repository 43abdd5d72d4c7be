/* The tensors that a model holds. Small ones may fix a shape, so they are written into the source;
 * the rest are weights, whose values the compiler never looks at. */
#include "base/convert.h"
#include "onnx/translator.h"

#include <string.h>

enum { LITERAL_FLOATS = 8, LITERAL_INTEGERS = 64 };

#define MASK_LIMIT (-65504.0) /* the least f16 */

static bool may_be_trained(DType t)
{
    return dtype_is_float(t) || t == DT_I8 || t == DT_U8;
}

bool suits_literal(DType dtype, Shape shape)
{
    const int64_t count = shape_count(shape);

    if (may_be_trained(dtype))
        return count <= (shape.rank > 1 ? 1 : LITERAL_FLOATS);
    return count <= LITERAL_INTEGERS;
}

static Symbol *symbol_of_text(Translator *t, const char *text)
{
    Symbol *s = arena_new(t->arena, Symbol);

    s->text = text;
    return s;
}

static Symbol *symbol_of_fill(Translator *t, Tensor value)
{
    Arena *a = t->arena;
    const Scalar first = shape_count(value.shape) ? scalar_load(value.dtype, value.data, 0)
                                                  : scalar_of(value.dtype, 0);

    return symbol_of_text(t, arena_format(a, "full(%s, %s, %s)", shape_text(a, value.shape),
                                          spell_number(a, value.dtype, first),
                                          dtype_name(value.dtype)));
}

Symbol *symbol_of_literal(Translator *t, Tensor value)
{
    Arena *a = t->arena;
    const int64_t count = shape_count(value.shape);

    if (value.dtype == DT_I64 && value.shape.rank <= 1) {
        const char **terms = arena_array(a, const char *, count);

        for (int64_t i = 0; i < count; i++)
            terms[i] = spell_number(a, DT_I64, scalar_load(DT_I64, value.data, i));
        return symbol_of_terms(t, terms, value.shape);
    }
    if (!count)
        return symbol_of_fill(t, value);

    const char *elements = spell_elements(a, value);
    Symbol *s = symbol_of_text(t, arena_format(a, "%s(%s)", dtype_name(value.dtype), elements));
    s->bare = value.dtype == DT_F32 && !value.shape.rank ? elements : NULL;
    return s;
}

/* The tensor's own name, unless it is taken or a safetensors file could not hold it. */
static const char *weight_name(Translator *t, const char *name)
{
    bool plain = *name && strcmp(name, "__metadata__") != 0;

    for (const char *c = name; *c; c++)
        plain &= *c >= ' ' && *c <= '~';
    name = plain ? name : arena_format(t->arena, "w_%s", text_as_identifier(t->arena, name));
    while (table_get_name(&t->weight_names, name))
        name = arena_format(t->arena, "%s_%d", name, t->weights.count);
    *table_slot_name(t->arena, &t->weight_names, name) = t;
    return name;
}

static Symbol *symbol_of_weight(Translator *t, const char *name, Tensor value)
{
    Arena *a = t->arena;
    const bool typed = value.dtype != DT_F32 && !dtype_is_half(value.dtype);
    StoredWeight w = {.stored = {.name = weight_name(t, name), .tensor = value}};

    w.symbol = symbol_of_text(t, arena_format(a, "param(%s, %s%s%s)", spell_path(a, w.stored.name),
                                              shape_text(a, value.shape), typed ? ", " : "",
                                              typed ? dtype_name(value.dtype) : ""));
    list_push(a, &t->weights, w);
    return w.symbol;
}

/* Whether it is 0, 1, 2 and so on along its only axis of any length, as positions are. */
static bool counts_up(Tensor value)
{
    const int64_t count = shape_count(value.shape);
    bool holds = value.dtype == DT_I64 && count == shape_last(value.shape);

    for (int64_t i = 0; holds && i < count; i++)
        holds = scalar_load(DT_I64, value.data, i).i == i;
    return holds;
}

/* The one value beside zero of a tensor that masks scores, or 0 for any other tensor. */
static double mask_value(Tensor value)
{
    double found = 0;

    for (int64_t i = 0; value.dtype == DT_F32 && i < shape_count(value.shape); i++) {
        const double x = scalar_load(DT_F32, value.data, i).f;

        if (x != 0 && (!(x < MASK_LIMIT) || (found != 0 && x != found)))
            return 0;
        found = x != 0 ? x : found;
    }
    return found;
}

/* The compiler has to see such a value, to keep it out of 16-bit storage. */
static Symbol *symbol_of_mask(Translator *t, const char *name, Tensor value, double masked)
{
    const Tensor flags = tensor_create(t->arena, DT_BOOL, value.shape);

    convert_elements(DT_F32, value.data, DT_BOOL, flags.data, shape_count(value.shape));

    Symbol *s = symbol_of_weight(t, name, flags);
    s->text = arena_format(t->arena, "where(%s, %s, 0.0)", s->text,
                           spell_number(t->arena, DT_F32, (Scalar){.f = masked}));
    return s;
}

Symbol *symbol_of_tensor(Translator *t, const char *name, Tensor value, int64_t element,
                         bool initializer)
{
    Symbol *s;

    if (!value.dtype) {
        s = symbol_of_text(t, NULL);
        s->flaw = arena_format(t->arena, "'%s' is of type %s, which is not supported", name,
                               onnx_element(element).name);
        return s;
    }

    const double masked = mask_value(value);
    if (suits_literal(value.dtype, value.shape))
        s = symbol_of_literal(t, value);
    else if (!(initializer && may_be_trained(value.dtype)) && tensor_is_uniform(value))
        s = symbol_of_fill(t, value);
    else if (counts_up(value))
        s = symbol_of_text(
            t, arena_format(t->arena, "iota(%s, -1)", shape_text(t->arena, value.shape)));
    else
        s = masked != 0 ? symbol_of_mask(t, name, value, masked) : symbol_of_weight(t, name, value);
    s->bits = onnx_element(element).bits;
    return s;
}

static Tensor listed_tensor(const OnnxAttribute *v)
{
    switch (v->kind) {
    case ONNX_REAL:
        return (Tensor){DT_F32, {0}, (void *)&v->real};
    case ONNX_INTEGER:
        return (Tensor){DT_I64, {0}, (void *)&v->integer};
    case ONNX_REALS:
        return (Tensor){DT_F32, SHAPE((int64_t)v->n_reals), v->reals};
    case ONNX_INTEGERS:
        return (Tensor){DT_I64, SHAPE((int64_t)v->n_integers), v->integers};
    case ONNX_TEXT:
    case ONNX_TEXTS:
        fail("strings are not supported");
    default:
        fail("its value is not a tensor");
    }
}

static Symbol *constant_symbol(Translator *t, const char *name, const OnnxAttribute *v)
{
    const Tensor value = v->tensor   ? onnx_tensor(t->file, v->tensor)
                         : v->sparse ? onnx_sparse_tensor(t->file, v->sparse)
                                     : listed_tensor(v);
    const int element = v->tensor ? v->tensor->element : v->sparse ? v->sparse->values->element : 0;

    return symbol_of_tensor(t, name, value, element, false);
}

/* A function's constant is one weight, however often the function is called. */
SymbolList translate_constant(Translator *t, const Call *c)
{
    SymbolList results = {0};

    if (c->attributes.count != 1 || c->output_count != 1)
        fail("a constant has one value and one output");

    const OnnxAttribute *v = c->attributes.items[0].value;
    void **slot = table_slot_address(t->arena, &t->stored, v);
    if (!*slot)
        *slot = constant_symbol(t, c->node->outputs[0], v);
    list_push(t->arena, &results, *slot);
    return results;
}

Checkpoint *live_weights(Translator *t)
{
    StoredTensor *tensors = arena_array(t->arena, StoredTensor, t->weights.count);
    int count = 0;

    for (int i = 0; i < t->weights.count; i++)
        if (t->weights.items[i].symbol->live)
            tensors[count++] = t->weights.items[i].stored;
    return checkpoint_create(t->arena, t->file->loc.source->path, tensors, count);
}
