/* The graph IR. One graph holds a whole model: every entry, and the weights they share.
 *
 * Nodes are immutable and interned, so equal computations are one pointer. A node is *static* when
 * it depends on no input or state; a static node that a kernel reads becomes a prepared weight,
 * and the nodes behind it are its recipe. Every other node belongs to exactly one entry. */
#ifndef INGOT_GRAPH_GRAPH_H
#define INGOT_GRAPH_GRAPH_H

#include "base/shape.h"
#include "base/table.h"
#include "base/writer.h"
#include "graph/formula.h"
#include "graph/size/size.h"

/* Operands are given in order; those in brackets may be NULL. */
typedef enum {
    /* Leaves. */
    OP_INPUT,    /* input `port.index` of entry `port.entry` */
    OP_STATE,    /* state `port.index` as entry `port.entry` finds it */
    OP_WEIGHT,   /* checkpoint tensor `weight`, converted to the node's type */
    OP_CONSTANT, /* `data`, in the node's type */
    OP_FILL,     /* `value` everywhere */
    OP_IOTA,     /* each element's coordinate along `axis` */

    OP_MAP,    /* `fn` of operands that have the node's shape */
    OP_REDUCE, /* x: `fold.axis` combined to size 1 */

    /* Views of x. */
    OP_RESHAPE,
    OP_TRANSPOSE, /* axis i is x's axis `order[i]` */
    OP_SLICE, /* coordinate c of `slice.axis` is x's start + c * step; the step may be negative */
    OP_BROADCAST, /* same rank; axes of size 1 repeat */
    OP_PAD,       /* `pad.before` copies of `pad.value` lead `pad.axis`, and others fill its end */
    OP_CONCAT,    /* any number of operands, along `axis` */

    /* x, then k integer indices of one shape I, which address x's first k axes. The result has
     * shape I + x.shape[k:]. An index out of range is clamped, and is a fault if `gather.checked`.
     */
    OP_GATHER,
    /* x, updates, [mask: bool, I], then k indices as for a gather; updates have that gather's
     * shape. Gives x with the unmasked updates applied in row-major order: replacing, or combined
     * by `scatter.combine`. An unmasked index out of range is a fault, and its update is dropped.
     * `scatter.unique` promises that no two updates meet. */
    OP_SCATTER,
    OP_SCAN, /* x: the inclusive running `fold.combine` along the last axis */
    /* x: i32 positions of the first shape[-1] elements along the last axis in sorted order.
     * Stable in both directions; NaN sorts as the greatest value. */
    OP_SORT,

    /* a [batch, m, k], b [batch, n, k] -> [batch, m, n]. This and a convolution may be a *product
     * of bytes*: of u8 or i8 by i8, with sums in i32. Any other has one type throughout. */
    OP_CONTRACT,
    /* x [rows, k], w [experts, n, k], expert: integer [rows] -> [rows, n]. Checked like a gather.
     */
    OP_ROUTED,
    /* x [batch, spatial..., c], w [o, taps..., c / groups] -> [batch, spatial..., o]. */
    OP_CONV,
    /* x [batch, spatial..., c]: `window.combine` over each window, leaving out the padding. */
    OP_WINDOW,
    /* Operands by AttentionOperand -> [batch, queries, heads, value size]. A query that sees no key
     * gives zeros. */
    OP_ATTENTION,

    /* Weight quantization along the last axis, in groups of `quant.group` (the last may be short):
     * w = (code - zero) * scale, with unsigned codes of `quant.bits` bits and a default zero of
     * 2^(bits-1). Scales are f32 and zeros f32, both [..., groups]; codes are u8, one an element.
     * With `quant.e4m3` a code is a float of 8 bits instead, and w = code * scale. */
    OP_SCALES, /* w: its scales, symmetric unless `quant.affine` */
    OP_ZEROS,  /* w, scales: whole-numbered zero points for the affine form */
    OP_CODES,  /* w, scales, [zeros] */
    /* codes, scales, [zeros], and with `quant.rounds`, [input scales]. Those have the scales'
     * shape, and say nothing of the weight: see passes/quantize.c. */
    OP_DEQUANTIZE,
    /* codes [..., k] -> u32 [..., k * bits / 32], k a multiple of 32 / bits. In a word, codes 2i
     * and 2i + 1 start at bits i * bits and 16 + i * bits, so one shift and mask yields a pair.
     * With `quant.bytes`, 8-bit codes stay in order instead: as u8 if E4M3, else as i8, less 128.
     */
    OP_PACK,

    /* Roots: what an entry does. */
    /* x, [count: an i64 scalar, broadcast]: x becomes output `port.index`. With a count, only so
     * many elements do, and the memory after them is not touched. */
    OP_OUTPUT,
    OP_WRITE,   /* x becomes state `port.index`, once every read of the old value is done */
    OP_REQUIRE, /* bool []: false is a fault, reported as `port.message` */

    OP_LIVE, /* x, count: i64 []. The elements of x, of which those from `count` on are unspecified
              */

    /* The number of trips (i64 []), the first carried values, then all else that the body uses.
     * Gives result `loop.result` of `loop.loop`. */
    OP_LOOP,
    OP_VARIABLE, /* in a body: what operand `variable.index` of its loop gives to a trip */

    /* Collectives: every one of the graph's ranks gives its x, and all get the same result. */
    OP_ALL_REDUCE, /* f32 x: their sum */
    OP_ALL_GATHER, /* x: [ranks, ...] */
} Op;

/* Weights files and tuning files hash these numbers, so a new operator goes last. */
enum { OP_COUNT = OP_ALL_GATHER + 1 };

typedef enum {
    ATTENTION_Q,    /* [batch, queries, heads, size] */
    ATTENTION_K,    /* [batch, keys, kv heads, size]; head h reads kv head h / (heads / kv heads) */
    ATTENTION_V,    /* [batch, keys, kv heads, value size] */
    ATTENTION_MASK, /* [bool [batch, heads, queries, keys]]: false hides a key */
    ATTENTION_BIAS, /* [float, likewise]: added to the scaled scores; -inf hides a key */
    ATTENTION_LENGTH, /* [integer [batch]]: keys from here on are hidden and never read */
    ATTENTION_OFFSET, /* [integer [batch]]: makes it causal; query i sees keys up to offset + i */
    /* [integer [batch, queries]] each: a query sees the keys from its first up to its end. Keys
     * before, or after, all those that a batch's queries see may hold anything. */
    ATTENTION_FIRST,
    ATTENTION_END,
    /* [float [batch, heads]]: the score of one more key, whose value is zero. The constant -inf
     * gives a plain softmax instead, which is NaN for a query that sees no key. */
    ATTENTION_SINKS,
    /* [batch, heads, queries, keys] each: those of `attention.score`, a formula that takes a scaled
     * score to the one that the bias is added to. */
    ATTENTION_TERMS,
    ATTENTION_OPERANDS = ATTENTION_TERMS + MAX_FORMULA_TERMS
} AttentionOperand;

enum { SCATTER_X, SCATTER_UPDATES, SCATTER_MASK, SCATTER_INDICES };
enum { MAX_SPATIAL = MAX_RANK - 2 };

/* Output position p and tap t meet input position p * stride + t * dilation - before.
 * Convolutions take `taps` from their weights. */
typedef struct {
    int64_t taps, stride, dilation, before, after;
} WindowAxis;

/* What an operator needs beside its operands. Interning compares the bytes, so the builders clear
 * it first. */
typedef union {
    struct {
        int entry, index;
        const char *message;
    } port;
    const struct Weight *weight;
    const void *data;
    Scalar value;
    int axis;
    Fn fn;
    struct {
        int axis;
        Fn combine;
    } fold;
    int order[MAX_RANK];
    struct {
        int axis;
        int64_t start, step;
    } slice;
    struct {
        int axis;
        int64_t before;
        Scalar value;
    } pad;
    struct {
        bool checked;
    } gather;
    struct {
        bool replaces, unique;
        Fn combine;
    } scatter;
    bool descending;
    struct {
        const WindowAxis *axes; /* interned; one for each spatial axis */
        int64_t groups;
        Fn combine;
        int abreast; /* of a depthwise convolution that is a product: the groups in a batch */
    } window;
    struct {
        double scale;
        const Formula *score; /* interned, or NULL */
    } attention;
    struct {
        int bits;
        bool affine, e4m3;
        bool table;  /* a gather of its rows reads the codes too, not a copy of the values */
        bool rounds; /* a product may round its other operand to the same kind of codes */
        int64_t group;
        bool bytes;
    } quant;
    struct {
        const struct Loop *loop; /* interned */
        int result;
    } loop;
    struct {
        int entry, index;
        int loop; /* as Node.loop */
    } variable;
} Attrs;

/* How much of an f32 node --dtype must leave alone. Each includes the one before. */
typedef enum {
    PRECISION_FREE,
    PRECISION_KEPT,  /* its result is stored in f32 */
    PRECISION_WIDE,  /* and it rounds neither operands nor weights */
    PRECISION_EXACT, /* and --quantize spares it: it makes angles */
} Precision;

typedef struct Node {
    Op op;
    DType dtype;
    Shape shape;
    Attrs attrs;
    int input_count;
    struct Node **inputs;

    int entry;           /* STATIC, or the index of the entry it belongs to */
    bool from_weight;    /* depends on a checkpoint, so its value is unknown while planning */
    int loop;            /* the number of the innermost open loop that it varies in, or 0 */
    int id;              /* unique and below Graph.node_total; greater than every operand's */
    const Loc *loc;      /* where it was first written; may be NULL */
    const char *name;    /* of the variable that first held it; may be NULL */
    Precision precision; /* the most that anyone has asked of it; a view has its operand's */

    /* NULL, or an operand that this only improves on, so that weights made with either suit a plan.
     */
    const struct Node *refines;
} Node;

enum { STATIC = -1 };

typedef List(Node *) NodeList;

enum { LOOP_TRIPS, LOOP_CARRIED }; /* among a loop's operands and variables */

/* A loop's body. No root leads to its nodes, so passes do not see them, and they use only its
 * variables: one for each operand. The first is the trip's number, from 0; then come the carried
 * values, which start as their operands; the rest never change.
 *
 * A trip's first results are the next carried values, and the loop gives the last of each. Any
 * other is a row, and the loop gives [bound, ...] of them, with zeros for trips that it left out.
 */
typedef struct Loop {
    int64_t bound; /* it makes no more trips, whatever its operand says */
    int carried_count;
    bool conditional; /* the first carried value is a bool [], and trips go on while it holds */
    bool widens;      /* some node of the body does */
    NodeList variables, results;
    NodeList body; /* all that the results need, operands first */
} Loop;

/* How --random-weights fills a weight. */
typedef enum {
    INIT_AUTO, /* uniform, scaled so that a product with it keeps its operand's variance */
    INIT_ONES, /* near 1 and positive: gains, variances */
    INIT_RANK, /* no tensor, with or without a checkpoint: the rank that it is prepared for */
} WeightInit;

typedef struct Weight {
    const char *path; /* the tensor's name in the checkpoint, alternatives resolved */
    DType dtype;      /* as the graph sees it: f32 for stored f16, bf16 and f32 */
    Shape shape;
    WeightInit init;
    const Loc *loc;
} Weight;

/* How a value is dealt out to ranks: element i is in part i / run % parts, whatever its shape. Rank
 * r holds part r * parts / ranks, with the elements in their order. */
typedef struct {
    int64_t run;
    int parts; /* 0 if each rank holds the whole */
} Shard;

/* An input, an output or a state. */
typedef struct {
    const char *name;
    DType dtype;
    Shape shape;
    const Loc *loc;
    bool codes; /* its bytes are E4M3: it was declared as `cache_dtype` under --cache-dtype fp8 */

    /* NULL unless a size varies; else one for each axis. `shape` is then the most that they can be.
     * An input's or an output's elements are dense at the call's sizes, and no kernel touches the
     * bytes after them. A state keeps `shape`, and a call uses its first coordinates on each axis.
     */
    const Size *const *sizes;

    /* Of an output with a size that is `from_data`: the output, an i64[rank], that gives its shape.
     * That one comes after the entry's own, has the name "NAME.shape", and is marked `is_shape`. */
    int shape_output;
    bool is_shape;

    /* Of a state that ranks divide. `shape` is then that of a part. */
    Shard shard;
    Shape whole;
} Port;

static inline Shape port_whole_shape(const Port *port)
{
    return port->shard.parts ? port->whole : port->shape;
}

typedef List(Port) PortList;

typedef struct {
    const char *name;
    const Loc *loc;
    PortList inputs, outputs;
    Sizing sizing;
} Entry;

typedef struct {
    Arena *arena;
    DimList dims;       /* those that vary */
    DimList fixed_dims; /* the model's other integers, each with its value for a bound */
    List(Entry) entries;
    PortList states;
    List(const Weight *) weights;
    NodeList roots;
    bool indices_guard; /* a write to a state waits on whether some index is in range */
    bool narrowed;      /* the integers pass changed it */
    bool unchecked;     /* a gather lost a check that could not fail */
    int ranks;          /* the processes that run it together; 0 unless it is sharded */

    NodeList nodes;      /* those that a root needs, operands first; see graph_collect */
    int node_total;      /* every node ever made: the size of an array indexed by id */
    const Loc *loc;      /* where the builders place new nodes and report errors */
    Precision precision; /* what they ask of each node that they give */
    int loops_opened;
    Table interned, interned_bytes, weights_by_path, loops;
} Graph;

/* What the passes know of an operator without naming it. */
typedef struct {
    const char *name;
    bool is_root;
    bool has_port; /* `attrs.port` says which entry it belongs to */
    bool is_view;  /* an element of the result is one element of operand 0, at a fixed place */
    bool moves;    /* its elements are those of its operands, or a constant: nothing is computed */
    bool keeps_index; /* element i depends only on element i of each operand */
    bool multiplies;  /* it sums products, of operands that are rounded to the storage type */
    bool has_family;  /* it always gets a kernel of its own kind, unless it is static */
    bool streams;     /* a part of a static one can be made without holding its operands whole */
} OpInfo;

extern const OpInfo ops[OP_COUNT];

Graph *graph_create(Arena *a);

/* The one node with these parts. It checks nothing: see build.h. */
Node *graph_intern(Graph *g, Op op, DType dtype, Shape shape, const Attrs *attrs,
                   Node *const *inputs, int input_count);

/* One stable copy of the bytes, so that attributes can be compared as pointers. */
const void *graph_intern_bytes(Graph *g, const void *bytes, size_t count);

/* The nodes that `roots` need, in order of id. The walk includes nodes for which `stops` is true
 * but does not pass them; `stops` may be NULL. Its cost follows the size of the result. */
NodeList graph_closure(Arena *a, Node *const *roots, int root_count,
                       bool (*stops)(void *context, const Node *n), void *context);

/* Brings `nodes` up to date with the roots. The list moves only if it changes. */
void graph_collect(Graph *g);

/* The users of each of `g->nodes`, indexed by id; a node that uses it twice is listed twice. */
NodeList *graph_users(Arena *a, const Graph *g);

/* Rebuilds the graph operands first. `rule` gets each node as it was and as it stands on its
 * rewritten operands, and returns its replacement, of the same type and shape. Nodes that the
 * rule builds are not offered to it. */
typedef Node *RewriteRule(Graph *g, void *context, const Node *old, Node *n);
void graph_rewrite(Graph *g, RewriteRule *rule, void *context);

/* Aborts, naming `stage`, unless every node follows its operator's shape and type rules. */
void graph_verify(Graph *g, const char *stage);

void graph_dump(Writer *w, const Graph *g);

/* How many of the entries, from the first, are as written; the rest are their further classes. */
static inline int graph_written_entries(const Graph *g)
{
    int count = 0;

    while (count < g->entries.count && g->entries.items[count].sizing.entry == count)
        count++;
    return count;
}

/* How many of its inputs, from the first, a caller gives. */
static inline int entry_given_inputs(const Entry *e)
{
    return e->inputs.count - (e->sizing.words.count > 0);
}

static inline int64_t node_count(const Node *n)
{
    return shape_count(n->shape);
}

static inline bool node_is_map(const Node *n, Fn fn)
{
    return n->op == OP_MAP && n->attrs.fn == fn;
}

static inline bool node_multiplies_bytes(const Node *n)
{
    return (n->op == OP_CONTRACT || n->op == OP_CONV) && n->dtype != n->inputs[0]->dtype;
}

static inline bool node_is_collective(const Node *n)
{
    return n->op == OP_ALL_REDUCE || n->op == OP_ALL_GATHER;
}

/* The cast from f32 to f32 that marks where a model widens a value, until the first pass. */
static inline bool node_widens(const Node *n)
{
    return node_is_map(n, FN_CAST) && n->dtype == n->inputs[0]->dtype;
}

static inline void node_demand(Node *n, Precision precision)
{
    if (precision > n->precision && !ops[n->op].is_view)
        n->precision = precision;
}

static inline bool attention_is_plain(const Node *n)
{
    const Node *sinks = n->inputs[ATTENTION_SINKS];

    return sinks && sinks->op == OP_FILL && sinks->attrs.value.f == dtype_lowest(DT_F32).f;
}

/* The matrix of which `n` takes columns, as x[:, index] does; else NULL. */
Node *node_columns_of(const Node *n, Node **index);

/* Where a view finds its elements: at `offset` + the sum of coordinate * stride, in its operand. */
typedef struct {
    int64_t offset, strides[MAX_RANK];
} ViewMap;

ViewMap node_view_map(const Node *view);

/* The positions in one window of a convolution or a window reduction. */
int64_t node_tap_count(const Node *n);

/* Its operands, without the absent ones that follow attention's offset. */
static inline int node_operand_count(const Node *n)
{
    int count = n->input_count;

    while (n->op == OP_ATTENTION && count > ATTENTION_FIRST && !n->inputs[count - 1])
        count--;
    return count;
}

/* The first weight that `n` depends on, or NULL. */
const Weight *node_first_weight(const Node *n);

/* "add", "reduce max", "attention". */
const char *node_operator(Arena *a, const Node *n);

/* A name for people: the weight's path, the port's or the variable's name, else the operator. */
const char *node_label(const Graph *g, const Node *n);

#endif
