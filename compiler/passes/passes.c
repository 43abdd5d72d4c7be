#include "passes/common.h"

static const struct {
    const char *name;
    Pass *run;
} passes[] = {
    {"source", NULL},
    {"loops", unroll_loops},
    {"concats", shorten_concats},
    {"precision", settle_precision},
    {"simplify", simplify},
    {"idioms", find_idioms},
    {"shard", shard_tensors},
    {"scatters", expand_scatters},
    {"attention", expand_attention},
    {"shuffles", unshuffle_weights},
    {"experts", route_experts},
    {"windows", split_windows},
    {"layout", sink_transposes},
    {"scales", fold_scales},
    {"convolutions", lower_convolutions},
    {"integers", multiply_integers},
    {"slices", slice_weights},
    {"quantize", quantize_weights},
    {"norms", fold_norms},
    {"sequences", split_sequences},
    {"reductions", split_reductions},
    {"simplify", simplify},
    {"channels", widen_channels},
    {"operands", align_operands},
};

Program *passes_run(Graph *g, const PassOptions *options)
{
    Node **verified = NULL;

    graph_collect(g);
    for (int i = 0; i < COUNT(passes); i++) {
        if (passes[i].run)
            passes[i].run(g, options);
        /* Dump first: a broken graph is the one worth reading. */
        if (options->dump) {
            Writer w = {.arena = g->arena};

            graph_dump(&w, g);
            options->dump(options->dump_context, i, passes[i].name, writer_text(&w));
        }
        if (g->nodes.items != verified)
            graph_verify(g, passes[i].name);
        verified = g->nodes.items;
    }
    return fuse(g, options);
}
