/* A node becomes a call of the library's function for its operator. lang/std/aten/aten.ingot says
 * how names and arguments are matched. */
#include "import/pt2/walker.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#define ATEN "torch.ops.aten."

enum { MAX_WALKED = 1000000, MAX_LISTED = 200, MAX_TITLE = 100 };

typedef struct {
    const char *op;
    const Ast *function; /* NULL if there is none */
    bool in_place, copies, is_python;
} AtenOperator;

static bool ends_with(const char *text, size_t length, const char *end)
{
    return length > strlen(end) && memcmp(text + length - strlen(end), end, strlen(end)) == 0;
}

static const Ast *library_function(Walker *w, const char *prefix, const char *op)
{
    return table_get_name(&w->script->library, arena_format(w->arena, "%s_%s", prefix, op));
}

static AtenOperator operator_of(Walker *w, const char *target)
{
    AtenOperator o = {.is_python = !text_starts_with(target, "torch.ops.")};
    const char *dot = strrchr(target, '.');

    if (o.is_python) {
        o.op = dot ? dot + 1 : target;
        o.function = library_function(w, "python", o.op);
        return o;
    }
    if (!text_starts_with(target, ATEN)) {
        o.op = text_as_identifier(w->arena, target + strlen("torch.ops."));
        o.function = library_function(w, "custom", o.op);
        return o;
    }

    const char *name = target + strlen(ATEN);
    size_t length = strcspn(name, ".");
    if (ends_with(name, length, "__") && text_starts_with(name, "__") && length > 4) {
        o.in_place = name[2] == 'i' && !text_starts_with(name, "__invert");
        o.op = arena_text(w->arena, name + 2 + o.in_place, length - 4 - o.in_place);
    } else {
        o.in_place = ends_with(name, length, "_");
        o.op = arena_text(w->arena, name + (*name == '_'), length - o.in_place - (*name == '_'));
    }
    o.function = *name == '_' ? library_function(w, "aten_", o.op) : NULL;
    o.function = o.function ? o.function : library_function(w, "aten", o.op);
    if (!o.function && ends_with(o.op, strlen(o.op), "_copy")) {
        o.op = arena_text(w->arena, o.op, strlen(o.op) - strlen("_copy"));
        o.function = op_is_view(o.op) ? library_function(w, "aten", o.op) : NULL;
        o.copies = true;
    }
    return o;
}

static bool has_no_effect(const char *target)
{
    return text_starts_with(target, ATEN "_assert_tensor_metadata.") ||
           text_starts_with(target, ATEN "sym_constrain_range") ||
           text_starts_with(target, "torch.ops.profiler.");
}

/* "encoder.layer.0.output": the innermost module that the node is in. Each entry of the stack is
 * "key,path,class". */
static const char *module_of(Walker *w, const json_t *node, bool *is_layer)
{
    const char *stack = json_string_value(member(node, "metadata.nn_module_stack"));
    const char *last = !stack ? "" : strrchr(stack, ';') ? strrchr(stack, ';') : stack;
    const char *end = strrchr(last, ','), *start = end;

    while (start && start > last && start[-1] != ',')
        start--;
    if (end && text_starts_with(start, "_empty_nn_module_stack"))
        end = NULL;
    *is_layer = end && text_starts_with(end, ",torch.nn.");

    char *path =
        arena_format(w->arena, "%.*s", end && end - start < MAX_TITLE ? (int)(end - start) : 0,
                     end ? start : "");
    for (char *c = path; *c; c++)
        *c = *c < ' ' || *c > '~' ? '?' : *c;
    return path;
}

const char *node_description(Walker *w, const json_t *node)
{
    const char *target = json_string_value(member(node, "target"));
    const char *module = module_of(w, node, &(bool){false});

    target = !target ? "a node" : target + (text_starts_with(target, "torch.ops.") ? 10 : 0);
    return arena_format(w->arena, "%.*s%s%s", MAX_TITLE, target, *module ? ", in " : "", module);
}

static bool mentions(const json_t *x, const json_t *name)
{
    const char *key;
    const json_t *part;

    for (size_t i = 0; i < json_array_size(x); i++)
        if (mentions(json_array_get(x, i), name))
            return true;
    json_object_foreach((json_t *)x, key, part)
    {
        if (mentions(part, name))
            return true;
    }
    return json_equal(x, name);
}

/* Layers that training may drop draw their lot in any mode, and the export keeps the draw. */
static bool is_idle_draw(const json_t *graph, const json_t *node)
{
    const json_t *nodes = member(graph, "nodes");
    const json_t *name = member(json_array_get(member(node, "outputs"), 0), "as_tensor.name");

    if (!name || !text_starts_with(member_text(node, "target"), "torch.ops.aten.rand."))
        return false;
    for (size_t i = 0; i < json_array_size(nodes); i++)
        if (mentions(member(json_array_get(nodes, i), "inputs"), name))
            return false;
    return !mentions(member(graph, "outputs"), name);
}

static void find_missing(Walker *w, const json_t *graph, Table *seen, TextList *missing)
{
    const json_t *nodes = member(graph, "nodes");

    for (size_t i = 0; i < json_array_size(nodes); i++) {
        const json_t *node = json_array_get(nodes, i), *inputs = member(node, "inputs");
        const char *target = member_text(node, "target");

        if (is_idle_draw(graph, node))
            continue;

        void **slot = table_slot_name(w->arena, seen, target);

        if (!*slot && !has_no_effect(target) && !control_find(target) &&
            !operator_of(w, target).function)
            list_push(w->arena, missing, node_description(w, node));
        *slot = w;
        for (size_t j = 0; j < json_array_size(inputs); j++)
            find_missing(w, member(json_array_get(inputs, j), "arg.as_graph.graph"), seen, missing);
    }
}

void require_operators(Walker *w, const json_t *graph)
{
    Writer text = {.arena = w->arena};
    TextList missing = {0};

    find_missing(w, graph, &(Table){0}, &missing);
    for (int i = 0; i < missing.count && i <= MAX_LISTED; i++)
        emit(&text, "\n    %s", i < MAX_LISTED ? missing.items[i] : "and more");
    if (missing.count)
        fail("%d operator%s not supported; run_decompositions() may express %s by others:%s",
             missing.count, missing.count == 1 ? " is" : "s are",
             missing.count == 1 ? "it" : "them", writer_text(&text));
}

/* Sets the heading to the module's first numbered part, and gives a name for the result. */
static const char *enter_module(Walker *w, const json_t *node, const char *op)
{
    bool is_layer;
    const char *path = module_of(w, node, &is_layer), *dot = strrchr(path, '.');
    const char *own = dot ? dot + 1 : path;
    size_t length = strcspn(path, ".");

    for (const char *at = path; (at = strchr(at, '.')); at++) {
        if (isdigit((unsigned char)at[1])) {
            length = (size_t)(at + 1 - path) + strcspn(at + 1, ".");
            break;
        }
    }
    w->script->heading = arena_text(w->arena, path, length);
    return is_layer && is_identifier(own) ? own : op;
}

static int parameter_place(const AtenOperator *o, const char *name)
{
    const Ast *parameters = ast_child(o->function, ROUTINE_PARAMETERS);

    for (int i = 0; i < parameters->children.count; i++)
        if (strcmp(ast_child(parameters, i)->text, name) == 0)
            return i;
    return -1;
}

/* Where and how a tensor is kept does not change its values, nor does an option that is not set. */
static bool is_passed(const AtenOperator *o, const char *name, const json_t *argument)
{
    static const char *const dropped[] = {"device",        "layout",       "pin_memory",
                                          "memory_format", "non_blocking", "out"};

    for (int i = 0; i < COUNT(dropped); i++)
        if (strcmp(dropped[i], name) == 0)
            return false;
    if (member(argument, "as_none") && parameter_place(o, name) < 0)
        return false;
    return strcmp(name, "end") != 0 || json_integer_value(member(argument, "as_int")) != INT64_MAX;
}

/* Whether the argument can go without its name, as the function's `index`th. */
static bool fits_position(const AtenOperator *o, int index, const char *name,
                          const json_t *argument)
{
    const Ast *parameters = ast_child(o->function, ROUTINE_PARAMETERS);
    const Ast *p = index < parameters->children.count ? ast_child(parameters, index) : NULL;

    if (o->is_python || (p && index == 0 && strcmp(p->text, "self") == 0))
        return true;
    return p && p->kind == AST_PARAMETER && strcmp(p->text, name) == 0 &&
           (!ast_child(p, PARAMETER_DEFAULT) || member(argument, "as_tensor"));
}

/* The call's arguments from the `first` on. */
static AtenCall spell_call(Walker *w, const GraphScope *scope, const json_t *node,
                           const AtenOperator *o, size_t first)
{
    const json_t *inputs = member(node, "inputs");
    AtenCall c = {.op = o->op, .function = o->function->text};
    Writer rest = {.arena = w->arena};
    bool positional = true;

    for (size_t i = first; i < json_array_size(inputs); i++) {
        const char *name = member_text(json_array_get(inputs, i), "name");
        const json_t *argument = member(json_array_get(inputs, i), "arg");

        positional =
            positional && is_passed(o, name, argument) && fits_position(o, (int)i, name, argument);
        if (!is_passed(o, name, argument))
            continue;
        if (!positional && !is_identifier(name))
            fail("an argument has no proper name");
        emit(&rest, ", %s%s%s", positional ? "" : name, positional ? "" : " = ",
             argument_text(w, scope, argument, &c.operands));
    }
    c.rest = writer_text(&rest);
    return c;
}

static const char *spell_fixed(Walker *w, const json_t *size)
{
    if (size_formula(size))
        fail("strides that vary are not supported");
    return arena_format(w->arena, "%" PRId64, size_example(size));
}

/* as_strided looks past its operand, at the memory of the root. */
static Slot *address_root(Walker *w, Slot *self, AtenCall *c)
{
    Slot *root = slot_root(self);
    const json_t *strides = member(root->meta, "strides");
    TextList texts = {0};

    for (size_t axis = 0; axis < json_array_size(strides); axis++)
        list_push(w->arena, &texts, spell_fixed(w, json_array_get(strides, axis)));
    c->rest = arena_format(w->arena, "%s, root_strides = [%s], root_offset = %s, own_offset = %s",
                           c->rest, spell_list(w->arena, texts.items, texts.count),
                           spell_fixed(w, member(root->meta, "storage_offset")),
                           spell_fixed(w, member(self->meta, "storage_offset")));
    return root;
}

/* An integer that is read from a tensor may be a size, which then needs the bound it was given. */
static void bound_item(Walker *w, const GraphScope *scope, const char *name, AtenCall *c)
{
    const char *formula =
        size_formula(json_object_get(member(scope->graph, "sym_int_values"), name));
    const json_t *range = formula ? symbol_range(w, formula) : NULL;
    const json_t *most = member(range, "max_val");

    if (json_is_integer(most))
        c->rest =
            arena_format(w->arena, "%s, at_most = %s", c->rest,
                         spell_number(w->arena, DT_I64, (Scalar){.i = json_integer_value(most)}));
}

static TextList result_names(Walker *w, const json_t *node)
{
    const json_t *outputs = member(node, "outputs");
    TextList all = {0};

    for (size_t i = 0; i < json_array_size(outputs); i++) {
        const TextList names = argument_names(w, json_array_get(outputs, i));

        for (int j = 0; j < names.count; j++)
            list_push(w->arena, &all, names.items[j]);
    }
    if (all.count == 1 && !*all.items[0])
        all.count = 0;
    return all;
}

static const json_t *meta_of(const GraphScope *scope, const char *name)
{
    return json_object_get(member(scope->graph, "tensor_values"), name);
}

static SlotList add_statement(Walker *w, const GraphScope *scope, TextList names,
                              const char *variable, SymbolList operands, const char *text)
{
    const char **variables = arena_array(w->arena, const char *, names.count);
    SlotList slots = {0};

    for (int i = 0; i < names.count; i++) {
        variables[i] = variable;
        if (meta_varies(meta_of(scope, names.items[i])) ||
            json_object_get(member(scope->graph, "sym_float_values"), names.items[i]))
            list_push(w->arena, &operands, varying_marker(w));
    }

    const SymbolList results = statement_add(w->script, variables, names.count, operands, text);
    for (int i = 0; i < names.count; i++) {
        Slot *slot = slot_create(w, results.items[i], meta_of(scope, names.items[i]));

        if (!slot->meta && slot->symbol->bare)
            slot->symbol->text = slot->symbol->bare;
        list_push(w->arena, &slots, slot);
    }
    return slots;
}

static Slot *tensor_of(Walker *w, const GraphScope *scope, const json_t *argument)
{
    Slot *slot = member(argument, "as_tensor") ? argument_slots(w, scope, argument).items[0] : NULL;

    return slot && slot->meta ? slot : NULL;
}

static int rank_of(const Slot *slot)
{
    return (int)json_array_size(member(slot->meta, "sizes"));
}

/* The float type in which PyTorch compares two operands, unless the language would choose it too.
 * A number, or a tensor with no axes, does not widen a tensor that has some. */
static DType common_type(const Slot *self, const Slot *other, bool other_is_f64)
{
    const DType a = meta_dtype(self->meta), b = other ? meta_dtype(other->meta) : DT_NONE;
    DType common = a == b ? a : DT_NONE;

    if (!other || !dtype_is_float(b))
        common = a;
    else if (!dtype_is_float(a))
        common = b;
    else if (!rank_of(self) != !rank_of(other))
        common = rank_of(self) ? a : b;
    if (common == DT_F32)
        return other_is_f64 || a == DT_F64 || b == DT_F64 ? DT_F32 : DT_NONE;
    return dtype_is_half(common) ? common : DT_NONE;
}

/* What a function may ask for, beyond its operator's arguments. */
static void add_types(Walker *w, const GraphScope *scope, const json_t *node, const AtenOperator *o,
                      const Slot *self, const json_t *meta, AtenCall *c)
{
    const json_t *other = node_argument(node, "other");
    const DType common =
        self && parameter_place(o, "common") >= 0
            ? common_type(self, tensor_of(w, scope, other), member(other, "as_sym_float"))
            : DT_NONE;

    if (common)
        c->rest = arena_format(w->arena, "%s, common = %s", c->rest, dtype_name(common));
    if (meta && parameter_place(o, "result_type") >= 0)
        c->rest =
            arena_format(w->arena, "%s, result_type = %s", c->rest, dtype_name(meta_dtype(meta)));
}

static bool shares_elements(const AtenOperator *o, const json_t *node, const Slot *self,
                            const json_t *meta)
{
    if (!self || !meta || o->copies || json_is_true(member(node_argument(node, "copy"), "as_bool")))
        return false;
    return op_is_view(o->op) || (op_may_be_view(o->op) && meta_same_places(self->meta, meta));
}

/* Whether the node gives its operand's values as they are, so that the source need not show it. */
static bool changes_nothing(const AtenOperator *o, const json_t *node, const Slot *self,
                            const json_t *meta)
{
    if (strstr(o->op, "dropout") && op_is_view(o->op))
        return json_is_false(member(node_argument(node, "train"), "as_bool"));
    return op_keeps_values(o->op) && json_equal(member(self->meta, "dtype"), member(meta, "dtype"));
}

/* The views of a list's tensors are not followed: result i is one of tensor i. */
static void note_loose_views(Walker *w, const GraphScope *scope, const json_t *node, const char *op,
                             SlotList results)
{
    const json_t *list = node_argument(node, "tensors");
    const SlotList bases =
        list && op_views_list(op) ? argument_slots(w, scope, list) : (SlotList){0};

    for (int i = 0; bases.count == results.count && i < bases.count; i++)
        slot_make_view(results.items[i], bases.items[i], (AtenCall){.op = op}, -1);
}

static SlotList call_operator(Walker *w, const GraphScope *scope, const json_t *node,
                              TextList names)
{
    const AtenOperator o = operator_of(w, member_text(node, "target"));
    const char *variable = enter_module(w, node, o.op);
    const json_t *meta = names.count ? meta_of(scope, names.items[0]) : NULL;
    const bool listed = member(json_array_get(member(node, "outputs"), 0), "as_tensors");
    Slot *self = tensor_of(w, scope, member(json_array_get(member(node, "inputs"), 0), "arg"));
    AtenCall c = spell_call(w, scope, node, &o, self ? 1 : 0);
    SlotList results = {0};

    if (self && strcmp(o.op, "as_strided") == 0)
        self = address_root(w, self, &c);
    if (names.count && (strcmp(o.op, "item") == 0 || strcmp(o.op, "local_scalar_dense") == 0))
        bound_item(w, scope, names.items[0], &c);
    add_types(w, scope, node, &o, self, meta, &c);

    Symbol *first = self ? slot_read(w, self) : NULL;
    SymbolList operands = {0};
    list_push(w->arena, &operands, first);
    for (int i = 0; i < c.operands.count; i++)
        list_push(w->arena, &operands, c.operands.items[i]);
    if (self && meta && changes_nothing(&o, node, self, meta)) {
        list_push(w->arena, &results, slot_create(w, first, meta));
        results.items[0]->conforms = true;
    } else {
        results =
            add_statement(w, scope, names, variable, operands,
                          arena_format(w->arena, "%s(%s%s)%s", c.function, first ? first->text : "",
                                       c.rest + (!first && *c.rest ? 2 : 0),
                                       listed && names.count == 1 ? "[0]" : ""));
    }
    if (!results.count)
        return results;
    w->misrecorded |= strcmp(o.op, "lstm") == 0;
    results.items[0]->converted = op_converts(o.op);

    Symbol *value = slot_read(w, results.items[0]);
    Slot *target = o.in_place ? self : tensor_of(w, scope, node_argument(node, "out"));
    if (shares_elements(&o, node, self, meta)) {
        if (o.in_place && self->outlives && !meta_same_layout(self->meta, meta))
            fail("it changes the shape or strides of an input or a buffer; use the form without _");
        for (int i = 0; i < results.count; i++)
            slot_make_view(results.items[i], self, c, listed ? i : -1);
    } else if (target) {
        slot_write(w, results.items[0] = target, value);
    } else if (o.in_place) {
        fail("what it changes is not a tensor");
    } else {
        note_loose_views(w, scope, node, o.op, results);
    }
    return results;
}

static void bind_names(Walker *w, GraphScope *scope, TextList names, SlotList slots)
{
    if (names.count > slots.count)
        fail("%d values are named, but there are %d", names.count, slots.count);
    for (int i = 0; i < names.count; i++)
        *table_slot_name(w->arena, &scope->slots, names.items[i]) = slots.items[i];
}

static void walk_node(Walker *w, GraphScope *scope, const json_t *node)
{
    const char *target = member_text(node, "target");
    const json_t *outer = w->node;
    Control *control = control_find(target);

    if (++w->nodes > MAX_WALKED)
        fail("the model has more than %d nodes; loops are unrolled", MAX_WALKED);
    if (has_no_effect(target) || is_idle_draw(scope->graph, node))
        return;
    w->node = node;

    const TextList names = result_names(w, node);
    bind_names(w, scope, names,
               control ? control(w, scope, node) : call_operator(w, scope, node, names));
    w->node = outer;
}

SlotList walk_graph(Walker *w, const json_t *graph, SlotList inputs)
{
    const json_t *nodes = member(graph, "nodes"), *outputs = member(graph, "outputs");
    GraphScope scope = {.graph = graph};
    TextList names = {0};
    SlotList results = {0};

    for (size_t i = 0; i < json_array_size(member(graph, "inputs")); i++) {
        const TextList own = argument_names(w, json_array_get(member(graph, "inputs"), i));

        list_push(w->arena, &names, own.count ? own.items[0] : "");
    }
    bind_names(w, &scope, names, inputs);
    for (size_t i = 0; i < json_array_size(nodes); i++)
        walk_node(w, &scope, json_array_get(nodes, i));
    for (size_t i = 0; i < json_array_size(outputs); i++) {
        const SlotList slots = argument_slots(w, &scope, json_array_get(outputs, i));

        for (int j = 0; j < slots.count; j++)
            list_push(w->arena, &results, slots.items[j]);
    }
    return results;
}
