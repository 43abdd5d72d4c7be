/* The generated parts of a row kernel's stretched loads: see kernels/cpu/stretch.h. */
#include "codegen/cpu/emitter.h"

static int64_t row_width(const Emitter *e)
{
    return e->kernel->body.chunks * e->kernel->body.lanes;
}

void cpu_declare_stretches(Emitter *e, StretchList all)
{
    if (all.count)
        emit_line(e->writer, "Scratch scratch = call->scratch;");
    for (int i = 0; i < all.count; i++)
        emit_line(e->writer,
                  "Stretch stretch%d = stretch_space(&scratch, %" PRId64 ", %" PRId64 ");", i,
                  all.items[i].place->high + 1, row_width(e));
}

/* The index's term with no factor that is row / divisor, or that modulo some count. */
static const Expr *adjacent_quotient(const Expr *index, int64_t *count)
{
    for (int i = 0; index->kind == EX_SUM && i < index->operand_count; i++) {
        const Expr *term = index->operands[i];
        const Expr *quotient = term->kind == EX_MOD ? term->operands[0] : term;

        *count = term->high + 1;
        if (index->factors[i] == 1 && quotient->kind == EX_DIV &&
            quotient->operands[0]->kind == EX_VAR && quotient->operands[0]->var == VAR_ROW)
            return quotient;
    }
    return NULL;
}

/* Where the source has its channels last, their lines are interleaved. The rows that take them then
 * follow one another, so that each is brought into the cache once. */
const char *cpu_row_in_turn(Emitter *e, StretchList all, const char *turn)
{
    int64_t count = 0;
    const Expr *quotient =
        all.count ? adjacent_quotient(all.items[0].load->operands[0], &count) : NULL;

    if (!quotient || e->kernel->extent.live || e->kernel->body.rows % (count * quotient->divisor))
        return turn;
    return arena_format(e->arena, "stretch_row(%s, %" PRId64 ", %" PRId64 ")", turn, count,
                        quotient->divisor);
}

static void emit_places(Emitter *e, Printer *p, const Stretch *s, int i)
{
    const int mark = cpu_loop(p, "chunk", "0", cpu_number(e, e->kernel->body.chunks));

    print_into(p, arena_format(e->arena, "(stretch%d.places + chunk * %d)", i, p->lanes), s->place);
    cpu_loop_end(p, mark);
    emit_line(e->writer, "stretch%d = stretch_surveyed(stretch%d, %" PRId64 ");", i, i,
              row_width(e));
}

static void emit_line_copy(Emitter *e, Printer *p, const Stretch *s, int i)
{
    const int mark = cpu_loop(p, "place", arena_format(e->arena, "stretch%d.first", i),
                              arena_format(e->arena, "stretch%d.end", i));

    print_assume_scalar(p, s->place, "place");
    emit_line(e->writer, "stretch%d.line[place] = %s;", i, print_in_lane(p, s->load));
    cpu_loop_end(p, mark);
}

void cpu_start_stretches(Emitter *e, Printer *p, StretchList all)
{
    if (!all.count)
        return;
    emit_open(e->writer, "if (unit == call->first)");
    for (int i = 0; i < all.count; i++)
        emit_places(e, p, &all.items[i], i);
    emit_close(e->writer, "");
    emit_open(e->writer, "if (unit == call->first || first == 0)");
    for (int i = 0; i < all.count; i++)
        emit_line_copy(e, p, &all.items[i], i);
    emit_close(e->writer, "");
}

void cpu_load_stretches(Emitter *e, Printer *p, StretchList all)
{
    for (int i = 0; i < all.count; i++) {
        const char *name = print_new_name(p, all.items[i].load);

        emit_line(e->writer, "ALIGNED float %s[%d];", name, p->lanes);
        emit_line(e->writer, "stretch_chunk(%s, stretch%d, chunk, %d);", name, i, p->lanes);
        print_assume_scalar(p, all.items[i].load, arena_format(e->arena, "%s[lane]", name));
    }
}
