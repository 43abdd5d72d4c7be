/* Evaluates a whole model. */
#include "lang/interp.h"

Graph *lang_evaluate(Arena *a, const LangOptions *options)
{
    Interp *in = module_load_model(a, options);

    for (int i = 0; i < in->declarations.count; i++) {
        const Declaration d = in->declarations.items[i];

        if (d.ast->kind == AST_ENTRY) {
            entry_open(in, d);
            entry_close(in, d);
        }
    }
    if (!in->graph->entries.count)
        fail("%s has no entry; write one as: entry NAME(x: f32[2, 3]) -> (y) { return x }",
             options->path);
    paths_warn_unused(in);
    in->graph->loc = NULL;
    graph_collect(in->graph);
    return in->graph;
}
