#include "codegen/cuda/cuda.h"

#include "base/checked.h"
#include "codegen/cuda/body.h"
#include "codegen/cuda/members.h"
#include "codegen/report/report.h"
#include "target/cuda/families.h"

#include <string.h>

#define TEXT(w, ...) arena_format((w)->arena, __VA_ARGS__)

void emit_size(Writer *w, const char *name, int64_t value)
{
    emit_line(w, "static constexpr %s %s = %" PRId64 ";", value > INT32_MAX ? "int64_t" : "int",
              name, value);
}

/* Templates read it as `k.name`, since shared code has it as a member. */
static void emit_marked_size(Writer *w, const char *name, int64_t value)
{
    emit_line(w, "static constexpr %s %s = %s;", value > INT32_MAX ? "int64_t" : "int", name,
              print_marked(w->arena, value));
}

void emit_flag(Writer *w, const char *name, bool value)
{
    emit_line(w, "static constexpr bool %s = %s;", name, value ? "true" : "false");
}

void emit_types(Writer *w, DType element)
{
    emit_line(w, "using Element = %s;", print_storage_type(element));
    emit_line(w, "using Accumulator = %s;", print_type(element));
}

void emit_scalar(Writer *w, const Kernel *k, const char *signature, const Expr *x,
                 const char *otherwise)
{
    Printer p = cuda_open_member(w, k, 1, signature);

    emit_line(w, "return %s;", x ? print_uniform(&p, x) : otherwise);
    emit_close(w, "");
}

void emit_output(Writer *w, const Kernel *k, int arg)
{
    emit_blank(w);
    emit_line(w, "using Output = %s;", print_storage_type(k->args.items[arg].dtype));
    emit_line(w, "INGOT_DEVICE Output *output() const { return p%d; }", arg);
}

/* Opens a member that reads `b`. If that is split, its pointers are hidden by ones that are moved
 * so that the batch's matrix lies where its index says. */
static Printer open_b_member(Writer *w, const Kernel *k, int lanes, const char *signature)
{
    const Split *split = kernel_split(k);
    Printer p = cuda_open_member(w, k, lanes, signature);

    if (!split)
        return p;

    const char *matrix = print_uniform(&p, k->product.b_matrix);

    emit_line(w, "const int slot = p%d[%s];", split->slots, matrix);
    for (int part = 0; part < WEIGHT_PARTS; part++) {
        const int arg = weight_part(&k->product.layout, part);

        if (arg != NO_ARG)
            emit_line(w,
                      "[[maybe_unused]] const auto *p%d = (slot & 1 ? p%d : this->p%d) + (slot / 2 "
                      "- int64_t(%s)) * %" PRId64 ";",
                      arg, split->cold[part], arg, matrix,
                      k->args.items[arg].count / split->matrices);
    }
    return p;
}

void emit_operand(Writer *w, const Kernel *k, const char *name, const Operand *x, DType element)
{
    const char *coordinates = k->kind == KERNEL_PRODUCT
                                  ? "Index batch, Index row, Index chunk"
                                  : "Index batch, Index head, Index row, Index chunk";
    const bool addressable =
        x->arg != NO_ARG && (x->format.code || k->args.items[x->arg].dtype == element);
    const char *type =
        addressable && x->format.code ? print_storage_type(k->args.items[x->arg].dtype) : "Element";

    emit_blank(w);
    emit_size(w, TEXT(w, "%s_lanes", name), x->lanes);
    emit_size(w, TEXT(w, "%s_chunks", name), x->chunks);
    emit_flag(w, TEXT(w, "%s_addressable", name), addressable);
    emit_flag(w, TEXT(w, "%s_early", name), operand_is_early(k->args.items, x));

    Printer (*const open)(Writer *, const Kernel *, int, const char *) =
        x == &k->product.b ? open_b_member : cuda_open_member;
    Printer p =
        open(w, k, x->lanes, TEXT(w, "void %s_values(%s, Accumulator *out)", name, coordinates));
    print_into(&p, "out", x->value);
    emit_close(w, "");
    if (k->kind == KERNEL_PRODUCT && product_has_slab_scales(&k->product)) {
        p = open(w, k, 1, TEXT(w, "float %s_scale(%s)", name, coordinates));
        emit_line(w, "return %s;", x->format.scale ? print_uniform(&p, x->format.scale) : "1");
        emit_close(w, "");
    }
    if (!addressable)
        return;

    p = open(w, k, 1, TEXT(w, "const %s *%s_address(%s)", type, name, coordinates));
    const char *address = TEXT(w, "&p%d[%s]", x->arg, print_uniform(&p, x->index));
    if (x->valid)
        address = TEXT(w, "%s ? %s : nullptr", print_uniform(&p, x->valid), address);
    emit_line(w, "return %s;", address);
    emit_close(w, "");
}

/* A member that gives the start of one row of a quantized weight's codes, scales or zeros. */
static void emit_weight_row(Writer *w, const Kernel *k, const char *name, int arg,
                            const char *row_length)
{
    const char *type = print_storage_type(k->args.items[arg].dtype);
    Printer p = open_b_member(w, k, 1, TEXT(w, "const %s *%s(Index batch, Index row)", type, name));

    emit_line(w, "return &p%d[(int64_t(%s) * n + row) * %s];", arg,
              print_uniform(&p, k->product.b_matrix), row_length);
    emit_close(w, "");
}

static void emit_quantized(Writer *w, const Kernel *k)
{
    const Product *p = &k->product;
    const WeightLayout *l = &p->layout;

    emit_size(w, "group", l->group);
    emit_size(w, "groups", l->groups);
    emit_size(w, "row_words", p->k * l->bits / 32);
    emit_flag(w, "has_zeros", l->zeros != NO_ARG);
    if (l->e4m3)
        emit_flag(w, "e4m3", true);
    if (l->bytes) {
        emit_flag(w, "plain_bytes", true);
        emit_weight_row(w, k, "b_bytes", l->codes, "depth");
        emit_scalar(w, k, "const uint32_t *b_codes(Index batch, Index row)", NULL,
                    "reinterpret_cast<const uint32_t *>(b_bytes(batch, row))");
    } else {
        emit_weight_row(w, k, "b_codes", l->codes, "row_words");
    }
    emit_weight_row(w, k, "b_scales", l->scales, "groups");
    if (l->zeros != NO_ARG)
        emit_weight_row(w, k, "b_zeros", l->zeros, "groups");
}

/* Where the batch puts the operand along the third axis of its tensor map. */
static void emit_layer(Writer *w, const char *name, const Operand *x)
{
    const int64_t unit = operand_batch_unit(x);

    emit_blank(w);
    emit_flag(w, TEXT(w, "%s_layered", name), unit);
    emit(w, "INGOT_DEVICE int %s_layer(Index batch) const", name);
    if (unit)
        emit_line(w, " { return (%s_address(batch, 0, 0) - &p%d[%" PRId64 "]) / %" PRId64 "; }",
                  name, x->arg, x->index->low, unit);
    else
        emit_line(w, " { return 0; }");
}

/* Which map holds the batch's matrix of `b`, and where along the third axis. */
static void emit_b_layer(Writer *w, const Kernel *k)
{
    const Product *p = &k->product;
    const Split *split = kernel_split(k);

    if (!split) {
        if (p->layout.bits)
            emit_scalar(w, k, "int b_layer(Index batch)", p->b_matrix, NULL);
        else
            emit_layer(w, "b", &p->b);
        emit_line(w, "INGOT_DEVICE const TensorMap *b_map(Index) const { return map_b; }");
        return;
    }
    emit_blank(w);
    emit_flag(w, "b_layered", true);
    open_b_member(w, k, 1, "int b_layer(Index batch)");
    emit_line(w, "return slot / 2 * %" PRId64 ";",
              p->layout.bits
                  ? 1
                  : k->args.items[p->b.arg].count / split->matrices / operand_batch_unit(&p->b));
    emit_close(w, "");
    open_b_member(w, k, 1, "const TensorMap *b_map(Index batch)");
    emit_line(w, "return slot & 1 ? map_cold : map_b;");
    emit_close(w, "");
}

/* What tma.cuh needs. A convolution's spatial axes are z, y and x. */
static void emit_boxes(Writer *w, const Kernel *k, const Solution *s)
{
    const Im2col *c = &k->product.im2col;

    emit_blank(w);
    emit_size(w, "spatial", c->spatial);
    emit_size(w, "channels", c->channels);
    for (int i = 0; c->spatial && i < max64(c->spatial, 2); i++) {
        const int at = c->spatial - 1 - i;
        const WindowAxis axis = at < 0 ? (WindowAxis){1, 1, 1, 0, 0} : c->axes[at];

        emit_marked_size(w, TEXT(w, "size_%c", "xyz"[i]), at < 0 ? 1 : c->output_size[at]);
        emit_size(w, TEXT(w, "taps_%c", "xyz"[i]), axis.taps);
        emit_size(w, TEXT(w, "stride_%c", "xyz"[i]), axis.stride);
        emit_size(w, TEXT(w, "dilation_%c", "xyz"[i]), axis.dilation);
        emit_size(w, TEXT(w, "before_%c", "xyz"[i]), axis.before);
    }
    if (!c->spatial)
        emit_layer(w, "a", &k->product.a);
    if (s->maps.count > 1 && strcmp(s->maps.items[1].name, "map_b") == 0)
        emit_b_layer(w, k);
}

static void emit_formats(Writer *w, const Product *p)
{
    static const char *const types[] = {
        [CODE_I8] = "int8_t", [CODE_U8] = "uint8_t", [CODE_E4M3] = "e4m3"};

    emit_line(w, "using Element = Codes<%s, %s>;", types[p->a.format.code],
              types[p->b.format.code]);
    emit_line(w, "using Accumulator = %s;", print_type(p->dtype));
    if (product_promotes(p))
        emit_flag(w, "promoted", true);
    if (product_has_slab_scales(p))
        emit_flag(w, "slab_scales", true);
}

static void emit_product(Writer *w, const Kernel *k, const Solution *s)
{
    const Product *p = &k->product;
    const bool prologue = p->prologue.stores.count > 0;

    if (product_has_codes(p))
        emit_formats(w, p);
    else
        emit_types(w, p->dtype);
    emit_size(w, "batches", p->batch);
    emit_marked_size(w, "m", p->m);
    emit_size(w, "n", p->n);
    emit_size(w, "depth", p->k);
    emit_size(w, "chunk_width", p->chunk_width);
    emit_size(w, "bits", p->layout.bits);
    emit_flag(w, "has_prologue", prologue);
    emit_flag(w, "sparse", p->sparse && !prologue);
    if (p->layout.bits)
        emit_quantized(w, k);
    if (prologue)
        cuda_emit_rows(w, k, &p->prologue);
    else
        emit_operand(w, k, "a", &p->a, p->dtype);
    emit_operand(w, k, "b", &p->b, p->dtype);
    cuda_emit_epilogue(w, k, s->staged);
    if (s->maps.count)
        emit_boxes(w, k, s);
    if (s->family == &conv_depthwise_family || s->family == &conv_halo_family)
        cuda_emit_image(w, k);
}

static void emit_sequence(Writer *w, const Kernel *k)
{
    const Sequence *s = &k->sequence;
    const DType t = s->x->dtype;

    emit_line(w, "using Element = %s;", print_type(t));
    emit_size(w, "rows", s->rows);
    emit_size(w, "length", s->length);
    emit_size(w, "keep", s->keep);
    emit_flag(w, "descending", s->descending);
    emit_scalar(w, k, "Element value(Index row, Index chunk)", s->x, NULL);
    if (k->kind == KERNEL_SCAN) {
        emit_scalar(w, k, "Element identity()", NULL,
                    print_constant(w->arena, t, fn_identity(s->combine, t)));
        emit_scalar(w, k, "Element combine(Element a, Element b)", NULL,
                    print_combine(w->arena, s->combine, t, "a", "b"));
    }
    emit_output(w, k, s->output);
}

/* The product of a kernel's coordinates, which a family may compute. */
static int64_t coordinate_limit(const Kernel *k)
{
    const Product *p = &k->product;
    const Attention *t = &k->attention;

    switch (k->kind) {
    case KERNEL_ROWS:
        return k->body.rows * k->body.chunks;
    case KERNEL_PRODUCT:
        return max64(p->batch * max64(p->m, p->n), p->k);
    case KERNEL_ATTENTION:
        return t->batch * t->heads * max64(t->queries, t->keys);
    case KERNEL_SCAN:
    case KERNEL_SORT:
        return k->sequence.rows * k->sequence.length;
    case KERNEL_LOOP:
    case KERNEL_EXTERNAL:
    case KERNEL_COLLECTIVE:
        break;
    }
    return 0;
}

/* The kernel's parameters, which are also its structure's members. */
typedef struct {
    Writer *members, parameters, values;
} Interface;

static void add_pointer(Interface *i, const char *type, const char *name)
{
    const char *comma = i->values.length ? ", " : "";

    emit_line(i->members, "%s *%s;", type, name);
    emit(&i->parameters, "%s%s *%s", comma, type, name);
    emit(&i->values, "%s%s", comma, name);
}

static Interface emit_members(Writer *w, const Kernel *k, const Solution *s, int numbers)
{
    Interface i = {w, {.arena = w->arena}, {.arena = w->arena}};

    for (int arg = 0; arg < k->args.count; arg++) {
        const Arg *a = &k->args.items[arg];

        add_pointer(&i, TEXT(w, "%s%s", a->written ? "" : "const ", print_storage_type(a->dtype)),
                    TEXT(w, "p%d", arg));
    }
    if (s->workspace_bytes)
        add_pointer(&i, "void", "workspace");
    if (kernel_takes_fault_words(k))
        add_pointer(&i, "uint32_t", "fault");
    for (int map = 0; map < s->maps.count; map++) {
        const char *name = s->maps.items[map].name;

        emit_line(w, "const TensorMap *%s;", name);
        emit(&i.parameters, ", const __grid_constant__ TensorMap %s", name);
        emit(&i.values, ", &%s", name);
    }
    for (int number = 0; number < numbers; number++) {
        emit_line(w, "Number n%d;", number);
        emit(&i.parameters, ", Number n%d", number);
        emit(&i.values, ", n%d", number);
    }
    return i;
}

/* A member that holds the extent, and is initialised after the pointers. Families take it as known
 * from their start, so one that an earlier kernel computes is waited for here. */
static void emit_extent(Writer *w, const Kernel *k)
{
    Printer p = {.writer = w, .kernel = k, .lanes = 1, .marks = true};

    emit_line(w, "const int %s = find_extent();", extent_name(&k->extent));
    emit_line(w, "static constexpr int least_extent = %d;", k->extent.early);
    emit_blank(w);
    emit_open(w, "INGOT_DEVICE int find_extent() const");
    if (!k->extent.early)
        emit_line(w, "grid_wait();");
    emit_line(w, "return %s;", print_uniform(&p, k->extent.live));
    emit_close(w, "");
}

static Interface emit_structure(Writer *w, const Kernel *k, const Solution *s, int numbers)
{
    emit_open(w, "struct %s_t", k->name);

    const Interface interface = emit_members(w, k, s, numbers);
    if (k->extent.live)
        emit_extent(w, k);
    emit_blank(w);
    emit_line(w, "using Index = %s;", coordinate_limit(k) > INT32_MAX / 4 ? "int64_t" : "int");
    emit_size(w, "threads", s->threads);
    for (const Parameter *p = s->parameters.items; p != list_end(s->parameters); p++)
        (parameter_is_launched(p) ? emit_marked_size : emit_size)(w, p->name, p->value);
    switch (k->kind) {
    case KERNEL_ROWS:
        if (s->family == &tiles_family || s->family == &columns_family)
            cuda_emit_tiles(w, k, s);
        else
            cuda_emit_rows(w, k, &k->body);
        break;
    case KERNEL_PRODUCT:
        emit_product(w, k, s);
        break;
    case KERNEL_ATTENTION:
        cuda_emit_attention(w, k, s);
        break;
    case KERNEL_SCAN:
    case KERNEL_SORT:
        emit_sequence(w, k);
        break;
    case KERNEL_LOOP:
        cuda_emit_loop(w, k, s);
        break;
    case KERNEL_EXTERNAL:
    case KERNEL_COLLECTIVE:
        BUG("%s has no code", k->name);
    }
    emit_close(w, ";");
    return interface;
}

void cuda_emit_marked(Writer *w, const Kernel *k, const Solution *s, int numbers)
{
    emit_line(w, "#include \"%s\"", s->family->file);
    emit_blank(w);

    const Interface interface = emit_structure(w, k, s, numbers);
    emit_blank(w);
    emit_line(w, "extern \"C\" __global__ void __launch_bounds__(%d%s)", s->threads,
              s->blocks_per_processor ? TEXT(w, ", %d", s->blocks_per_processor) : "");
    emit_open(w, "%s(%s)", k->name, writer_text(&interface.parameters));
    emit_line(w, "%s(%s_t{%s});", s->family->name, k->name, writer_text(&interface.values));
    emit_close(w, "");
}

void cuda_emit_kernel(Writer *w, const Kernel *k, const Solution *s)
{
    Writer marked = {.arena = w->arena};

    if (s->shared.owner) {
        emit_bytes(w, s->shared.text, strlen(s->shared.text));
        return;
    }
    emit_line(w, "// %s", kernel_summary(w->arena, k));
    cuda_emit_marked(&marked, k, s, 0);
    for (char *rest = marked.text, *piece; (piece = strsep(&rest, (char[]){NUMBER_MARK, 0}));)
        emit_bytes(w, piece, strlen(piece));
}

void cuda_emit(Writer *w, const Plan *plan)
{
    const Target *target = &plan->program->target;
    const char *const *origins = report_origins(w->arena, plan);

    emit_line(w, "// Generated by Ingot. Define INGOT_MACHINE to choose the architecture, and");
    emit_line(w, "// INGOT_KERNEL to compile one kernel alone.");
    emit_line(w, "#ifndef INGOT_MACHINE\n#define INGOT_MACHINE 0\n#endif");
    for (int machine = 0; machine < target->machine_count; machine++) {
        for (int i = 0; i < plan->compiled.count; i++) {
            const Kernel *k = plan->compiled.items[i];

            if (kernel_code_owner(k, machine) != k)
                continue;
            emit_blank(w);
            emit_line(
                w,
                "#if INGOT_MACHINE == %d && (!defined(INGOT_KERNEL) || INGOT_KERNEL == %d) // %s",
                machine, k->id, target->machines[machine]->name);
            emit(w, "%s", origins[i]);
            cuda_emit_kernel(w, k, k->solutions[machine]);
            emit_line(w, "#endif");
        }
    }
}
