/* The axes of a padded tensor, and what the primitives do with them. */
#ifndef INGOT_LANG_VARYING_PADDED_H
#define INGOT_LANG_VARYING_PADDED_H

#include "base/checked.h"
#include "lang/varying/varying.h"

/* The first `size` of `room` places are live. */
typedef struct {
    const Size *size;
    int64_t room;
} Part;

/* Most axes are one part. Merging axes moves nothing, so it leaves dead places between the live
 * ones: such an axis has the parts that were merged, outermost first. */
typedef struct {
    const Size *size; /* the product of the parts' */
    int64_t room;     /* likewise; the node's size on this axis */
    int part_count;   /* 0 for one part */
    const Part *parts;
    bool zeroed; /* its dead places hold zeros */
} Axis;

typedef struct Padded {
    Node *node;
    const Port *state; /* if its dead elements are still this state's, and in their places */
    Axis axes[MAX_RANK];
} Padded;

static inline bool axis_varies(const Axis *a)
{
    return !size_is(a->size, a->room);
}

static inline int padded_rank(const Padded *x)
{
    return x->node->shape.rank;
}

/* Making axes (axes.c). One for a size has the least room that holds it. */
Axis axis_fixed(Interp *in, int64_t size);
Axis axis_of(Interp *in, const Size *size);
Axis axis_of_parts(Interp *in, const Part *parts, int count);
int axis_parts(const Axis *a, Part *parts); /* appends up to MAX_RANK, and counts them */
int axes_of(Interp *in, Value shape, Axis *axes);
Shape axes_shape(const Axis *axes, int rank);
const Size *axes_count(Interp *in, const Axis *axes, int rank);
const char *axes_text(Interp *in, const Axis *axes, int rank);

/* Any tensor or number as a Padded, and back to a plain tensor if nothing varies. */
Padded padded_of(Interp *in, Value v, DType t, const char *what);
Value value_padded(Interp *in, Padded x);
Value value_with_axes(Interp *in, Value plain, const Axis *axes);

/* Bringing tensors to the same axes, as broadcasting does. `common` gets them; each value becomes a
 * plain one that broadcasts to their room. Returns their number. */
int padded_align(Interp *in, Value *values, int count, Axis *common);
Node *padded_fit(Interp *in, Padded x, const Axis *axes, int rank); /* likewise, to given axes */
void padded_match(Interp *in, Padded *x, int axis, const Axis *to); /* one axis, of equal size */
const Axis *axis_preferred(const Axis *a, const Axis *b);

/* Moving and hiding dead elements (layout.c). */
DType index_type(int64_t room);
Node *axes_live(Interp *in, const Axis *axes,
                int rank);                        /* broadcasts to their room; NULL for all */
Node *padded_needed(Interp *in, const Padded *x); /* the node, its dead end marked so */
void padded_mask(Interp *in, Padded *x, int axis, Scalar fill);
void padded_arrange(Interp *in, Padded *x, int axis, const Axis *to); /* which has its size */
void padded_compact(Interp *in, Padded *x, int axis);                 /* to one part */
void padded_take(Interp *in, Padded *x, int axis, Node *places, const Axis *to); /* clamped */
void padded_pad(Interp *in, Padded *x, int axis, const Size *before, const Size *after,
                Scalar fill);

/* For each place of the axis, how many live ones come before it, if it is live. */
Node *axis_ranks(Interp *in, const Axis *a, DType t);

/* reshape.c. A NULL among the sizes takes what is left. */
Padded padded_reshape(Interp *in, Padded x, const Size **sizes, int rank);

/* For choosing size classes (ports.c): `x` is computed with this much work for each of `count`. */
void note_work(Interp *in, const Padded *x, const Size *count, double flops, double bytes);
void note_pass(Interp *in, const Padded *x, double passes); /* over its elements */

/* The primitives: views.c, folds.c, products.c and lookups.c. */
VaryingHandler varying_cast, varying_where, varying_iota, varying_reshape, varying_unsqueeze,
    varying_permute, varying_broadcast, varying_slice, varying_pad, varying_concat;
VaryingHandler varying_reduce, varying_scan, varying_sort, varying_window;
VaryingHandler varying_einsum, varying_routed, varying_convolve, varying_attend;
VaryingHandler varying_lookup, varying_put;

/* Pads the spatial axes of `x` for a window. `lists` are the strides, dilations and paddings, which
 * become plain. `axes` gets the result's axes, but for the last. */
void prepare_window(Interp *in, Padded *x, const int64_t *taps, Value *lists, Scalar fill,
                    Axis *axes);

#define ADD(a, b) size_binary(in->sizes, FN_ADD, a, b)
#define SUB(a, b) size_binary(in->sizes, FN_SUB, a, b)
#define MUL(a, b) size_binary(in->sizes, FN_MUL, a, b)
#define DIV(a, b) size_binary(in->sizes, FN_DIV, a, b)
#define LEAST(a, b) size_binary(in->sizes, FN_MIN, a, b)
#define MOST(a, b) size_binary(in->sizes, FN_MAX, a, b)
#define EQUAL(a, b) size_binary(in->sizes, FN_EQ, a, b)
#define AT_MOST(a, b) size_binary(in->sizes, FN_LE, a, b)
#define NUMBER(n) size_int(in->sizes, n)

#endif
