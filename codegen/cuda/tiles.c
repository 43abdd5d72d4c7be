/* Prints the members of a kernel's structure that tiles.cuh calls. */
#include "codegen/cuda/body.h"

#include "base/checked.h"
#include "target/cuda/layouts/tiling.h"

/* Loads come ahead of all the arithmetic, unless they belong to a fold. */
static void emit_spread(Printer *p, const Spread *s, int number)
{
    const char *values = arena_format(p->writer->arena, "loaded%d", number);

    print_in_words(p, s->load, s->base, s->offset, s->width);
    if (s->load->vars >= VAR_BIT(VAR_LOOP))
        return;
    emit_line(p->writer, "%s %s[%d];", print_storage_type(s->load->via), values, p->lanes);
    print_fetch(p, s->load, values);
    print_assume(p, s->load, values);
}

static void emit_compute(Writer *w, const Kernel *k, const Tiling *t)
{
    const Body *b = &t->body;
    Printer p =
        cuda_open_member(w, k, b->lanes, "void compute(Results &out, Index row, Index chunk)");

    p.vector_access = b->lanes == t->run && !(t->run & (t->run - 1));
    p.approximate = cuda_may_approximate(w->arena, k, &k->body);
    for (int i = 0; i < t->spreads.count; i++)
        emit_spread(&p, &t->spreads.items[i], i);
    for (int i = 0; i < b->stores.count; i++)
        print_into(&p, arena_format(w->arena, "out.v%d", i),
                   print_stored_value(k, &b->stores.items[i]));
    for (int i = 0; i < b->watches.count; i++) {
        const char *values = arena_format(w->arena, "watched%d", i);
        Body one = {0};

        list_push(w->arena, &one.watches, b->watches.items[i]);
        emit_line(w, "float %s[%d];", values, b->lanes);
        print_into(&p, values, b->watches.items[i].value);
        print_array_watches(&p, &one, values);
    }
    emit_close(w, "");
}

void cuda_emit_tiles(Writer *w, const Kernel *k, const Solution *s)
{
    const Tiling t = solution_tiling(w->arena, k, s);
    const Body *b = &t.body;

    if (b->stages.count) {
        cuda_emit_rows(w, k, b);
        return;
    }
    emit_blank(w);
    emit_line(w, "static constexpr Index rows = %" PRId64 ", row_chunks = %" PRId64 ";", b->rows,
              b->chunks);
    emit_line(w, "static constexpr Index result_width = %" PRId64 ";",
              k->body.chunks * k->body.lanes);
    emit_blank(w);
    emit_open(w, "struct Results");
    for (int i = 0; i < b->stores.count; i++)
        emit_line(w, "%s v%d[%d];", print_type(b->stores.items[i].value->dtype), i, b->lanes);
    emit_close(w, ";");
    emit_compute(w, k, &t);
    emit_blank(w);
    emit_line(w, "template <class Tile>");
    emit_open(w, "INGOT_DEVICE void store(const Tile &tile) const");
    for (int i = 0; i < b->stores.count; i++)
        emit_line(w, "tile.store(p%d, tile.results.v%d);", b->stores.items[i].arg, i);
    emit_close(w, "");
}
