/* The members of a CUDA attention kernel's structure. */
#include "target/cuda/attention.h"
#include "codegen/cuda/body.h"
#include "codegen/cuda/members.h"

#include <inttypes.h>

#define TEXT(w, ...) arena_format((w)->arena, __VA_ARGS__)

/* Where a run of keys lies along the third axis of the operand's tensor map. */
static void emit_layer(Writer *w, const Attention *t, const char *name, const Operand *x)
{
    const KeyRuns runs = attention_runs(t, x);

    emit_blank(w);
    emit_size(w, TEXT(w, "%s_run", name), runs.length);
    emit_open(w, "INGOT_DEVICE int %s_layer(Index batch, Index head, Index row) const", name);
    emit_line(w,
              "return uint64_t(%s_address(batch, head, row, 0) - &p%d[%" PRId64 "]) / %" PRId64 ";",
              name, x->arg, x->index->low, runs.unit);
    emit_close(w, "");
}

/* What only moves a score needs no more accuracy than the weights that it becomes. */
static void emit_term(Writer *w, const Kernel *k, const char *signature, const Expr *x,
                      const char *otherwise)
{
    Printer p = cuda_open_member(w, k, 1, signature);

    p.approximate = p.exponent =
        dtype_is_half(k->attention.dtype) && cuda_is_smooth(w->arena, k, &k->attention.epilogue);
    emit_line(w, "return %s;", x ? print_uniform(&p, x) : otherwise);
    emit_close(w, "");
}

static void emit_epilogue(Writer *w, const Kernel *k)
{
    const Attention *t = &k->attention;

    if (t->output != NO_ARG) {
        emit_output(w, k, t->output);
        return;
    }

    Printer p = cuda_open_member(w, k, t->epilogue.lanes,
                                 "void finish(Index row, Index chunk, const float *acc)");
    p.approximate = cuda_may_approximate(w->arena, k, &t->epilogue);
    print_stores(&p, &t->epilogue, false);
    emit_close(w, "");
}

void cuda_emit_attention(Writer *w, const Kernel *k, const Solution *s)
{
    const Attention *t = &k->attention;

    emit_types(w, t->dtype);
    emit_size(w, "batches", t->batch);
    emit_size(w, "heads", t->heads);
    emit_size(w, "kv_heads", t->kv_heads);
    emit_size(w, "queries", t->queries);
    emit_size(w, "keys", t->keys);
    emit_size(w, "size", t->size);
    emit_size(w, "value_size", t->value_size);
    emit_line(w, "static constexpr float scale = %s;",
              print_constant(w->arena, DT_F32, scalar_of(DT_F32, t->scale)));
    if (attention_passes(t))
        emit_size(w, "passes", attention_passes(t));
    emit_flag(w, "has_mask", t->mask);
    emit_flag(w, "has_bias", t->bias);
    emit_flag(w, "has_score", t->score);
    emit_flag(w, "has_length", t->length);
    emit_flag(w, "causal", t->offset);
    emit_flag(w, "has_first", t->first);
    emit_flag(w, "has_end", t->end);
    emit_flag(w, "has_sinks", t->sink);
    emit_flag(w, "plain", t->plain);
    emit_flag(w, "has_epilogue", t->output == NO_ARG);
    emit_operand(w, k, "q", &t->q, t->dtype);
    emit_operand(w, k, "k", &t->k, t->dtype);
    emit_operand(w, k, "v", &t->v, t->dtype);
    if (s->maps.count) {
        emit_layer(w, t, "k", &t->k);
        emit_layer(w, t, "v", &t->v);
    }
    emit_scalar(w, k, "bool mask(Index batch, Index head, Index row, Index chunk)", t->mask,
                "true");
    emit_term(w, k, "float bias(Index batch, Index head, Index row, Index chunk)", t->bias, "0");
    emit_term(w, k,
              "float score(Index batch, Index head, Index row, Index chunk, const float *acc)",
              t->score, "acc[0]");
    emit_scalar(w, k, "int length(Index batch)", t->length, "keys");
    emit_scalar(w, k, "int offset(Index batch)", t->offset, "keys");
    emit_scalar(w, k, "int first(Index batch, Index row)", t->first, "0");
    emit_scalar(w, k, "int end(Index batch, Index row)", t->end, "keys");
    emit_scalar(w, k, "float sink(Index batch, Index head)", t->sink, "0");
    emit_epilogue(w, k);
}
