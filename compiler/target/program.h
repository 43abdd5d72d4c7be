/* A model as kernels over buffers. Fusion builds it; the planner orders and places it. */
#ifndef INGOT_TARGET_PROGRAM_H
#define INGOT_TARGET_PROGRAM_H

#include "target/target.h"

typedef enum {
    BUFFER_ACTIVATION,
    BUFFER_WORKSPACE,
    BUFFER_WEIGHT,
    BUFFER_STATE,
    BUFFER_INPUT,
    BUFFER_OUTPUT,
} BufferKind;

typedef enum { SPACE_DEVICE, SPACE_PINNED_HOST } MemorySpace;

typedef struct {
    BufferKind kind;
    const char *name;
    DType dtype;
    Shape shape;
    int64_t bytes;
    int port;     /* of an input, output or state: its index in the graph */
    Node *recipe; /* of a weight: the static node it holds, which has its type and size */

    /* Set by the planner. */
    int id;         /* unique in the program */
    int64_t offset; /* in the arena, the weights or the state; of a port, in the staging area */
    int device;
    MemorySpace space;
} Buffer;

typedef List(Buffer *) BufferList;

/* A kernel argument's buffer, and the graph values that it holds around the command. Each has as
 * many elements as the buffer, in the same order. */
typedef struct {
    Buffer *buffer;
    Node *before; /* NULL unless the command reads it, or updates a part of it */
    Node *after;  /* NULL unless the command writes it */
    /* Where the argument points, a multiple of 16. The layers of a cache then share kernels, and a
     * command may bind one buffer at several offsets. */
    int64_t offset_bytes;
} Binding;

typedef struct {
    Kernel *kernel;    /* the planner makes equal kernels one */
    Binding *bindings; /* one for each argument */
    const Loc *loc;
    NodeList fused; /* the operations it performs, views left out, in order */

    /* Set by the planner. */
    int id;            /* its place in the entry */
    Buffer *workspace; /* or NULL */
    List(int) after;   /* direct predecessors */
} Command;

/* One entry. Run one after another as listed, the commands give the entry's meaning. */
typedef struct {
    const Entry *entry;
    BufferList inputs, outputs; /* one for each port */
    BufferList temporaries;     /* activations, then workspaces */
    List(Command *) commands;
} Routine;

/* What a kernel can report at run time. Fault code c is faults[c - 1]. */
typedef struct {
    const char *message;
    const Loc *loc;
} Fault;

typedef struct {
    Graph *graph;
    Target target;
    BufferList weights, states; /* states: one for each in the graph */
    List(Routine) routines;     /* one for each entry */
    List(Fault) faults;
} Program;

#endif
