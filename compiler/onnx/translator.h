/* The translator. Each node becomes a call of its operator's function in lang/std/onnx*.ingot, and
 * each statement is evaluated as it is written, which gives the shapes and constants that later
 * ones need. Private to compiler/onnx/. */
#ifndef INGOT_ONNX_TRANSLATOR_H
#define INGOT_ONNX_TRANSLATOR_H

#include "base/file.h"
#include "formats/onnx.h"
#include "lang/ast.h"
#include "lang/session.h"

#include <setjmp.h>

#define ONNX_LIBRARY "std/onnx.ingot"

typedef List(struct Symbol *) SymbolList;

/* A tensor of the model, as the source spells it. */
typedef struct Symbol {
    const char *text; /* a variable, a literal or a weight; NULL if it could not be translated */
    const char *bare; /* the same as plain numbers, where those would get its type; or NULL */
    const char *flaw; /* if it has no text and nobody has been told: why, as "is a string" */
    int bits;         /* as in OnnxElement */
    bool varies;      /* its shape or its known value depends on a dim */

    /* A known i64 of rank 0 or 1 has a term for each element: "64", "batch" or "x.shape[1]". */
    const char **terms;
    Shape shape;
    SymbolList sources; /* the variables that the terms mention */

    bool live; /* the finished source mentions it */
} Symbol;

typedef struct {
    const char *text;
    const char *heading; /* the part of the model that it belongs to, or "" */
    SymbolList operands, results;
} Statement;

typedef struct {
    Symbol *symbol;
    StoredTensor stored;
} StoredWeight;

/* The names of a graph, or of one call of a function. */
typedef struct Namespace {
    Table symbols;
    Table producers;         /* the node that gives each name */
    Table started;           /* the nodes that are translated or on their way, by address */
    struct Namespace *outer; /* whose names a nested graph sees too */

    OnnxOpset *const *opsets;
    size_t opset_count;
    const struct Call *call; /* of the enclosing function, whose attributes it may refer to */
} Namespace;

typedef struct {
    const char *name;
    const OnnxAttribute *value;
} Attribute;

/* A node, with its references resolved. */
typedef struct Call {
    const OnnxNode *node;
    Namespace *names;
    SymbolList inputs; /* NULL where one is left out, but never last */
    List(Attribute) attributes;
    int output_count; /* up to the last that has a name */
} Call;

typedef struct {
    Arena *arena;
    OnnxFile *file;
    Session *session;
    Table library;   /* the functions of the operators' files, by name */
    Table functions; /* the model's own */

    List(Statement) statements;
    List(StoredWeight) weights;
    Table variables, weight_names; /* that are taken */
    Table stored;                  /* the symbols of initializers and constants, by address */
    Table graphs;                  /* unpacked, by the address of their attribute */
    const char *heading;

    TextList refusals;
    Table refused;    /* the same, as a set */
    jmp_buf *escape;  /* out of the node being translated */
    int depth, nodes; /* of graphs and calls in progress; translated so far */
} Translator;

/* Graphs, functions and refusals (nodes.c). Within a node, any error refuses that node alone. */
Namespace *names_create(Translator *t, Namespace *outer);
void names_define(Translator *t, Namespace *names, const char *name, Symbol *s);
Symbol *names_find(Translator *t, Namespace *names, const char *name);
void translate_initializers(Translator *t, Namespace *names, const OnnxGraph *graph);
void translate_nodes(Translator *t, Namespace *names, OnnxNode *const *nodes, size_t count);
void index_functions(Translator *t);
Symbol *symbol_usable(Translator *t, Symbol *s); /* or leaves the node */
void refuse(Translator *t, const char *what, const char *why);
const OnnxAttribute *call_attribute(const Call *c, const char *name); /* NULL when absent */

/* The inputs and dims (ports.c). Gives the entry's parameters, and writes the dims' lines. */
TextList declare_inputs(Translator *t, Namespace *names, const LangOptions *given, Writer *dims);
const char *port_flaw(Translator *t, const OnnxPort *port); /* why it is refused, or NULL */

/* Operators that are functions of the library (operators.c). */
void index_library(Translator *t);
const Ast *operator_function(Translator *t, const OnnxNode *n,
                             const Namespace *names); /* or NULL */
SymbolList translate_operator(Translator *t, const Call *c, const Ast *function);
int64_t opset_version(const Namespace *names, const char *domain); /* 0 if it is not imported */
bool is_default_domain(const char *domain);

/* Operators that hold graphs or tensors (control.c, constants.c). */
typedef SymbolList SpecialOperator(Translator *t, const Call *c);
SpecialOperator translate_if, translate_loop, translate_scan, translate_constant;

/* Constants and weights (constants.c). */
Symbol *symbol_of_tensor(Translator *t, const char *name, Tensor value, int64_t element,
                         bool initializer);
Symbol *symbol_of_literal(Translator *t, Tensor value);
bool suits_literal(DType dtype, Shape shape);
Checkpoint *live_weights(Translator *t);

/* Shape arithmetic (sizes.c). `fold_sizes` gives NULL unless the call's result has terms. */
Symbol *symbol_of_terms(Translator *t, const char **terms, Shape shape);
Symbol *fold_sizes(Translator *t, const Call *c, const Ast *function);

/* Statements (statements.c). A statement assigns to one variable for each of `names`. */
const char *variable_create(Translator *t, const char *name);
SymbolList statement_add(Translator *t, const char *const *names, int count, SymbolList operands,
                         const char *expression);
Symbol *symbol_compute(Translator *t, const char *name, SymbolList operands,
                       const char *expression);
Node *symbol_node(Translator *t, const Symbol *s);
void symbol_mark_live(Symbol *s);
void statements_print(Translator *t, Writer *w); /* those that a live symbol needs */

#define SYMBOLS(...)                                                                               \
    ((SymbolList){(Symbol *[]){__VA_ARGS__}, COUNT(((Symbol *[]){__VA_ARGS__})), 0})

/* Spelling (spelling.c). */
bool is_identifier(const char *text);
const char *spell_string(Arena *a, const char *text);
const char *spell_number(Arena *a, DType t, Scalar value);
const char *spell_elements(Arena *a, Tensor value);                    /* as nested lists */
const char *spell_list(Arena *a, const char *const *items, int count); /* "a, b" */
const char *spell_path(Arena *a, const char *name);
void emit_wrapped(Writer *w, const char *line);

/* `function(operands..., attributes...)`; `operands` stand for the call's inputs. */
const char *spell_call(Translator *t, const Call *c, const Ast *function, SymbolList operands);

#endif
