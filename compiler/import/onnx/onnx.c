/* A whole model as one entry. */
#include "import/onnx/onnx.h"

#include "import/onnx/translator.h"

#include <stdio.h>
#include <string.h>

#define PREAMBLE "import \"" ONNX_LIBRARY "\"\n"
#define COUNTER_STATE "state " CALL_COUNTER ": i64[]\n"

enum { LONGEST_LIST = 30000 }; /* bytes that fit in an error's message */

static void open_session(Translator *t, const char *dims, const char *parameters)
{
    LangOptions *options = arena_new(t->arena, LangOptions);

    options->path = t->file->loc.source->path;
    options->text =
        arena_format(t->arena, PREAMBLE COUNTER_STATE "%sentry run(%s) {}\n", dims, parameters);
    options->bound = t->bound;
    t->script->session = session_open(t->arena, options);
}

typedef struct {
    TextList ports, values;
} Outputs;

static void declare_output(Translator *t, Namespace *names, const OnnxPort *port, Outputs *outputs)
{
    Arena *a = t->arena;
    Symbol *s = names_find(t, names, port->name);
    const OnnxTensorType *declared = port->type ? port->type->tensor : NULL;
    const bool typed = declared ? declared->element != 0 : port->type != NULL;
    const char *flaw = s->flaw      ? s->flaw
                       : s->is_list ? "it is a sequence, which an output cannot be"
                       : typed      ? port_flaw(t, port)
                                    : NULL;

    if (flaw)
        refuse(t, arena_format(a, "output '%s'", port->name), flaw);
    if (flaw || !s->text || past_keep(t, names, port, s))
        return;

    const DType dtype = declared && typed ? onnx_element(declared->element).dtype
                                          : symbol_node(t->script, s)->dtype;
    const bool plain =
        is_identifier(port->name) && !session_name_is_taken(t->script->session, port->name);
    list_push(a, &outputs->ports,
              arena_format(a, "%s: %s", plain ? port->name : spell_string(a, port->name),
                           dtype_name(dtype)));
    list_push(a, &outputs->values, s->text);
    symbol_mark_live(s);
}

static Outputs declare_outputs(Translator *t, Namespace *names)
{
    const OnnxGraph *graph = t->file->model->graph;
    Outputs outputs = {0};
    Table seen = {0};

    if (!graph->n_outputs)
        fail_at(&t->file->loc, "the model has no outputs");
    for (size_t i = 0; i < graph->n_outputs; i++) {
        void **slot = table_slot_name(t->arena, &seen, graph->outputs[i]->name);

        if (!*slot)
            declare_output(t, names, graph->outputs[i], &outputs);
        *slot = t;
    }
    return outputs;
}

static void report_refusals(const Translator *t)
{
    Writer w = {.arena = t->arena};

    for (int i = 0; i < t->refusals.count; i++)
        emit(&w, "\n    %s", t->refusals.items[i]);
    if (w.length > LONGEST_LIST) {
        fprintf(stderr, "%s\n", writer_text(&w) + 1);
        fail_at(&t->file->loc, "the %d parts of the model above cannot be compiled",
                t->refusals.count);
    }
    if (t->refusals.count)
        fail_at(&t->file->loc, "%d part%s of the model cannot be compiled:%s", t->refusals.count,
                plural(t->refusals.count), writer_text(&w));
}

static const char *print_source(Translator *t, const char *dims, const char *parameters,
                                Outputs outputs)
{
    Arena *a = t->arena;
    Writer w = {.arena = a};

    emit_line(&w, "# Imported from %s.", spell_string(a, path_name(t->file->loc.source->path)));
    emit(&w, "\n" PREAMBLE "\n%s%s", dims, *dims ? "\n" : "");
    if (t->draws.count)
        emit(&w, COUNTER_STATE "\n");
    emit_wrapped(&w, arena_format(a, "entry run(%s) -> (%s) {", parameters,
                                  spell_list(a, outputs.ports.items, outputs.ports.count)));
    w.depth++;
    statements_print(t->script, &w);
    for (int i = 0; i < t->past.writes.count; i++)
        emit_wrapped(&w, t->past.writes.items[i]);
    if (t->draws.count)
        emit_line(&w, CALL_COUNTER " += 1");
    emit_line(&w, "return %s", spell_list(a, outputs.values.items, outputs.values.count));
    emit_close(&w, "");
    return writer_text(&w);
}

Translation onnx_translate(Arena *a, const char *path, const ImportOptions *options)
{
    Translator t = {.arena = a,
                    .file = onnx_open(a, path),
                    .script = script_create(a, ONNX_LIBRARY),
                    .bound = options->bound};
    const OnnxGraph *graph = t.file->model->graph;
    Namespace *names = names_create(&t, NULL);
    Writer dims = {.arena = a};

    t.script->knows_zero_points = !options->old_layout;
    t.float_type = model_float_type(&t);
    index_functions(&t);
    if (options->past_as_state)
        past_find(&t);
    translate_initializers(&t, names, graph);

    /* The first session only says which names are free for the inputs of the second. */
    open_session(&t, "", "");
    const TextList inputs = declare_inputs(&t, names, options, &dims);
    const char *parameters = spell_list(a, inputs.items, inputs.count);
    open_session(&t, writer_text(&dims), parameters);

    past_open(&t, names);
    translate_nodes(&t, names, graph->nodes, graph->n_nodes);
    const Outputs outputs = declare_outputs(&t, names);
    past_close(&t);
    report_refusals(&t);

    const char *text = print_source(&t, writer_text(&dims), parameters, outputs);
    return (Translation){text, script_weights(t.script, t.file->loc.source->path), t.float_type};
}
