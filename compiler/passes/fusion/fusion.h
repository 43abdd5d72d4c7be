/* Fusion turns the graph into kernels over buffers, in three steps.
 *
 *  1. boundary.c decides which values are *stored*. Every other value is computed again wherever
 *     it is used, so each stored value or root is one expression over other stored values.
 *  2. group.c orders those expressions and gathers them into kernels. A value that is used only
 *     within its group never reaches memory after all. merge.c saves some small kernels' launches.
 *  3. command.c lowers each group to a kernel, and bind.c gives its arguments buffers.
 *
 * This header is theirs alone. */
#ifndef INGOT_PASSES_FUSION_FUSION_H
#define INGOT_PASSES_FUSION_FUSION_H

#include "passes/demands.h"

enum { BUSY_THREADS = 1 << 15 }; /* enough to occupy a GPU */

/* These keep a kernel's text and arguments bounded, however deep or wide the model is. */
enum {
    MAX_EXPRESSION = 256, /* operations and operands */
    MAX_STAGES = 8,       /* each may repeat all the work before it */
};

typedef struct Group Group;
typedef struct Bundle Bundle;

/* What fusion knows of a node. */
typedef struct {
    bool stored;
    bool operand; /* a product or attention reads it from memory */
    bool lazy;    /* static, yet computed by the kernel from coordinates or from a smaller weight */
    bool inlined; /* never stored: its reader computes it, as attention does for each score */
    bool decoded; /* likewise, for each cached key */
    bool matrix;  /* static, and a product reads it whole; a gather then shares that layout */
    bool stage;   /* a reduction that the threads of a row make together */
    bool prologue; /* computed by the product kernels that read it; so are its views */
    bool total; /* adds up sums of strips, or follows from such totals; each reader computes it */
    bool watched[WATCH_KINDS];
    DType storage;

    /* Of stored values, roots and prologues. */
    int64_t rows, width; /* of the stages in its expression; 0 without any */
    int64_t inner;       /* the stride of their rows' elements: above 1, rows are columns */
    int size, stages;    /* of its expression */
    int64_t fold;        /* the longest that one thread makes for it; 0 if there is none */
    NodeList leaves;     /* the stored values it reads */
    NodeList readers;    /* and the inverse */
    NodeList awaits;     /* readers of the memory that it overwrites */
    Node *replaces;      /* of a scatter in place: the value whose buffer it takes over */
    bool replaced;       /* and of that value */
    bool deferred;      /* of a state write: it goes through a temporary, copied when all is read */
    bool done;          /* of a state write: scatters have made it already */
    NodeList *siblings; /* of a product or a loop: those that share its kernel, itself included */

    struct StateUse *home; /* the state whose buffer holds it, or NULL */
    int scatters;          /* into it, that are still to be placed */
    int depth;             /* the longest path to it over stored values */

    Group *group;
    Bundle *bundle;
    Buffer *buffer;
} Facts;

/* Where a product's columns come from: `columns[j]` of `product`, or j itself without a table. */
typedef struct {
    Node *product;
    const int32_t *columns;
} ColumnSource;

static inline int64_t first_column(const ColumnSource *source)
{
    return source->columns ? source->columns[0] : 0;
}

enum { MAX_SOURCES = 2 };

/* Values computed over one domain of `count` elements: a row kernel, a product's segment, or
 * attention's epilogue. */
struct Bundle {
    NodeList members;
    int64_t count;
    int64_t width, inner; /* of its stages, as in Facts; 0 without any */

    /* A segment has `length` places. Each takes one column from every source, and gives one element
     * of each member; or with a `pair_distance`, the two that lie so far apart. */
    int64_t length, pair_distance;
    int source_count;
    ColumnSource sources[MAX_SOURCES];
};

/* One kernel. `head` is its product, attention, scan, sort, loop or collective, or NULL for a row
 * kernel. That has one bundle, or two with rows of one width, of which the first has the most. */
struct Group {
    int position;
    Node *head;
    int size, stages; /* of its members together */
    List(Bundle *) bundles;
    Bundle *prologue; /* what a product computes and stores on the way to its operand; or NULL */
};

typedef List(Group *) GroupList;

typedef struct {
    Arena *arena;
    Arena *scratch; /* for lowerings and lists of accesses; lasts for one value or kernel */
    Graph *graph;
    const PassOptions *options;
    const Demands *demands;
    Program *program;
    ExprPool exprs;

    Facts *facts; /* by id, for the nodes that the graph had when fusion began */
    int facts_count;
    Table weights, faults; /* for interning */
} Fusion;

static inline Facts *facts_of(const Fusion *f, const Node *n)
{
    return &f->facts[n->id];
}

/* Asked last before a choice that weights files must not see: whether it may be made. */
static inline bool leaves_lax_form(const Fusion *f)
{
    return f->program->strict = !f->options->lax;
}

/* Whether to keep a fold out of a kernel with stages. A CPU keeps nothing from one stage for the
 * next, so it would repeat the fold in each. Asked last, as leaves_lax_form is. */
static inline bool keeps_folds_from_stages(const Fusion *f)
{
    return f->options->target.kind == TARGET_CPU && leaves_lax_form(f);
}

static inline void clear_scratch(Fusion *f)
{
    arena_free(f->scratch);
    f->scratch = arena_create();
}

/* The elements that a stored value's or a root's expression is evaluated for. */
static inline Shape domain_of(const Node *n)
{
    if (ops[n->op].is_root)
        return n->inputs[0]->shape;
    return n->op == OP_SCATTER ? n->inputs[SCATTER_UPDATES]->shape : n->shape;
}

/* storage.c: which static values are lazy, and every value's type in memory. */
void find_lazy_values(Fusion *f);
void choose_storage(Fusion *f);
DType weight_storage(const Fusion *f, const Node *n, bool table);

/* boundary.c */
void find_boundaries(Fusion *f);

/* hazards.c. The first stores the updates of each scatter that reads what it scatters into, and
 * returns whether it found any. The second decides which updates of an entry happen in place. */
bool separate_updates(Fusion *f);
void resolve_hazards(Fusion *f, NodeList nodes);

/* group.c: the kernels of one entry, in an order in which they can run. */
GroupList form_groups(Fusion *f, NodeList nodes);
NodeList predecessors(const Fusion *f, const Node *n); /* all that must run before it */
bool group_has_room(const Fusion *f, const Group *group, const Node *n);
void bundle_add(Fusion *f, Group *group, Bundle *bundle, Node *n);

/* merge.c */
GroupList merge_groups(Fusion *f, GroupList groups);

/* The index of the element at `place` in a row of stages. */
const Expr *row_element(ExprPool *p, const Expr *row, const Expr *place, int64_t width,
                        int64_t inner);

/* columns.c: divides a new product group's columns into segments. */
void arrange_columns(Fusion *f, Group *group);

/* The index in the segment's members of element `half` of a place. */
const Expr *segment_index(Fusion *f, const Bundle *b, const Expr *row, const Expr *place, int half);

/* lower.c: a node's element as a scalar expression. Indices count elements in row-major order. */
typedef struct Lowering Lowering;

struct Lowering {
    Fusion *fusion;
    /* Gives an element of a stored value or a prepared weight. */
    const Expr *(*leaf)(Lowering *l, Node *n, const Expr *index);
    void *context;
    bool table;   /* the leaf is being gathered from */
    bool in_loop; /* the nodes are a body's, so those that are static are lazy */

    Body *body;          /* takes the stages */
    const Expr *element; /* the index that the stages run over */
    NodeList visited;
    Table memo;
};

const Expr *lower(Lowering *l, Node *n, const Expr *index);

/* Likewise, but computes `n` even if it is stored. */
const Expr *lower_definition(Lowering *l, Node *n, const Expr *index);

/* The element of a convolution's input under tap number `tap` of output pixel number `pixel`. */
const Expr *lower_tap(Lowering *l, Node *n, const Expr *pixel, const Expr *tap,
                      const Expr *channel);

/* The weight that is number `step` in the filter of one output, where the filter is no matrix. */
const Expr *lower_filter(Lowering *l, const Node *n, const Expr *output, const Expr *step);

/* A scatter's update. Both conditions may be constant. */
typedef struct {
    const Expr *index, *value, *applies, *faults;
} Update;

Update lower_update(Lowering *l, Node *n, const Expr *index);

/* The index in a transparent node's operand. */
const Expr *view_index(ExprPool *p, const Node *n, const Expr *index);

int fault_code(Fusion *f, const Node *n);

/* The stored values that `n` reads for its element `index`. With stages, that is a row's or an
 * element's index, and `element` is the latter. */
typedef struct {
    Node *node;
    const Expr *index;
} Access;

typedef List(Access) AccessList;

void find_accesses(Fusion *f, Node *n, const Expr *index, const Expr *element, AccessList *list);

/* The elements of a buffer from `first` up to `end`. */
typedef struct {
    Buffer *buffer;
    int64_t first, end;
} Window;

typedef List(Window) WindowList;

/* command.c: a command while its kernel is being lowered. */
typedef struct {
    Fusion *fusion;
    Routine *routine;
    Group *group; /* its members are computed, not loaded */
    Kernel *kernel;
    List(Binding) bindings;
    WindowList touched; /* of each argument, from an aligned start */
    WindowList windows; /* to bind in place of the buffers that hold them */
    NodeList fused;
    const Bundle *bundle; /* the segment being lowered */
    const Expr *guard;    /* of all the stores that it adds for now; or NULL */
    bool aside;           /* as the arguments are that it binds for now */
} Sketch;

bool is_read_elsewhere(const Fusion *f, const Node *n); /* than in its own kernel */
void add_commands(Fusion *f, Routine *routine, NodeList nodes, GroupList groups);

/* A lowering whose leaves become the sketch's arguments. Finish it to record what it fused. */
Lowering sketch_lowering(Sketch *sketch, Body *body);
void sketch_finish(Sketch *sketch, const Lowering *l);

/* Adds to the body the stores of the bundle's members at `element`, or at `row` for those that have
 * one element a row. */
void sketch_stores(Sketch *sketch, Lowering *l, const Bundle *b, const Expr *element,
                   const Expr *row);

/* overflow.c: follows the choice of storage. */
void choose_watches(Fusion *f);

/* watches.c: add to the body the watches of `n`'s element, where it is computed and where it is
 * stored. */
void watch_result(Sketch *sketch, Body *body, const Node *n, const Expr *index, const Expr *value);
void watch_rounding(Sketch *sketch, Body *body, const Node *n, const Expr *index, const Expr *value,
                    bool per_row);

/* extent.c. The first gives the kernel an extent, if it can have one. */
void sketch_extent(Sketch *sketch, int64_t batches, int64_t rows);

/* Holds only where that element of the domain of `n` is sure to be computed from values that were
 * written; NULL if all are. */
const Expr *sketch_needed(Sketch *sketch, const Node *n, const Expr *index);

/* Whether a root stores that element; NULL if it stores all. */
const Expr *output_guard(Lowering *l, const Node *output, const Expr *index);

/* The length of the runs of a live output that its count cannot end within; 0 for other nodes. */
int64_t output_run(const Fusion *f, const Node *output);

/* chunk * lanes + lane, over `count` elements. */
const Expr *chunked_index(ExprPool *p, int64_t count, int lanes);

/* bind.c. Each sketch_ function gives an argument; `before` and `after` are as in Binding. */
Buffer *buffer_create(Arena *a, BufferKind kind, const char *name, DType dtype, Shape shape);
Buffer *buffer_of(Sketch *sketch, Node *n);
int sketch_bind(Sketch *sketch, Buffer *buffer, Node *before, Node *after);
int sketch_weight(Sketch *sketch, Node *n, DType storage);
int sketch_write(Sketch *sketch, Node *n);

/* For one access. The argument may be a window of the buffer, and `*index` is made relative to it.
 */
int sketch_access(Sketch *sketch, Buffer *buffer, const Expr **index, Node *before, Node *after);
void sketch_touch_all(Sketch *sketch, int arg); /* keeps it from being cut down */

/* families.c: the kernels of products, scans and sorts. */
Product product_problem(Fusion *f, Node *n); /* only its sizes, type and weight format */
void sketch_family(Sketch *sketch);
int operand_lanes(const Sketch *sketch, int64_t length);

/* Fills in where the operand lies, if it is addressable. */
Operand make_operand(ExprPool *p, const Expr *value, int64_t length, int lanes);

/* An element of an operand of `user`. A static one is prepared whole, in the operands' type. */
const Expr *operand_element(Sketch *sketch, Lowering *l, const Node *user, Node *x,
                            const Expr *index);

/* One source's rows of a weight: of the dense matrices, or of one part of quantized ones. */
Node *source_rows(Graph *g, const ColumnSource *source, int64_t length, int part);

/* Which of a weight's matrices a batch multiplies. If `checks`, a wrong choice is a fault. */
const Expr *chosen_matrix(Lowering *l, Matrices m, const Expr *batch, bool checks);

/* Prepares the static [matrices, rows, columns] as products read it, and gives one element. */
const Expr *sketch_matrix(Sketch *sketch, Node *stack, DType type, const Expr *matrix,
                          const Expr *row, const Expr *column);

/* codes.c: the same for a quantized stack, noting the `arguments` that hold its parts; and an
 * element of a quantized table, which so shares them with a product that reads it. */
const Expr *sketch_decoded(Sketch *sketch, const Quantized *q, const Expr *matrix, const Expr *row,
                           const Expr *column, WeightLayout *arguments);
const Expr *sketch_table(Sketch *sketch, Node *table, const Expr *index);

/* Whether the weight's codes lie as the products with a Format take them. */
bool is_packed_as_bytes(const Fusion *f, const Quantized *q);

/* Keeps the floats that a product's codes stand for from being stored. */
void find_encoded_inputs(Fusion *f);

/* Both operands of a product with an encoded_input. `w` has the arranged rows. */
void sketch_codes(Sketch *sketch, Lowering *l, const Quantized *w);

/* `sum`, an accumulator of such a product for one source of the segment, times those of its scales
 * that hold for whole rows. */
const Expr *scaled_sum(Sketch *sketch, Lowering *l, const ColumnSource *source, const Expr *sum);

/* attention.c. The first keeps what is cheap to compute for each score from being stored, and has
 * what is costly stored. */
void find_inlined_values(Fusion *f);
void sketch_attention(Sketch *sketch);

/* loop.c */
void sketch_loop(Sketch *sketch);

#endif
