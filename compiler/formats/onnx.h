/* ONNX files: the messages of onnx.proto, and the tensors in them. */
#ifndef INGOT_FORMATS_ONNX_H
#define INGOT_FORMATS_ONNX_H

#include "base/shape.h"
#include "base/table.h"
#include "formats/onnx.pb-c.h"

typedef struct {
    Arena *arena;
    Loc loc; /* the file as a whole */
    const OnnxModel *model;
    Table external; /* the data files that are mapped, by location */
} OnnxFile;

typedef struct {
    const char *name;
    DType dtype; /* DT_NONE when Ingot has no such type */
    int bits;    /* of an integer narrower than a byte, which `dtype` holds unpacked; else 0 */
} OnnxElement;

/* OnnxAttribute.kind. */
enum {
    ONNX_REAL = 1,
    ONNX_INTEGER,
    ONNX_TEXT,
    ONNX_TENSOR,
    ONNX_GRAPH,
    ONNX_REALS,
    ONNX_INTEGERS,
    ONNX_TEXTS,
};

OnnxFile *onnx_open(Arena *a, const char *path); /* the model has a graph */
const OnnxGraph *onnx_nested_graph(OnnxFile *f, const OnnxAttribute *attribute);

OnnxElement onnx_element(int64_t code);

/* The data is read-only and need not be aligned. An element type that Ingot lacks gives DT_NONE
 * and no data; data that does not suit the shape is bad input. */
Tensor onnx_tensor(OnnxFile *f, const OnnxTensor *t);
Tensor onnx_sparse_tensor(OnnxFile *f, const OnnxSparse *s); /* made dense */

#endif
