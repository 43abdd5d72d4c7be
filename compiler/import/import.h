/* Foreign models as source, so that there is one way into the compiler. */
#ifndef INGOT_IMPORT_IMPORT_H
#define INGOT_IMPORT_IMPORT_H

#include "lang/lang.h"

typedef struct {
    const Define *defines;
    int define_count;
    TextList varied;    /* the dims whose values are bounds */
    int64_t bound;      /* of sizes that only the data decides; or 0 */
    bool past_as_state; /* an ONNX decoder's past inputs and present outputs become state */
    bool old_layout;    /* --old-layout, so zero points are weights like any other */
} ImportOptions;

typedef struct {
    const char *text;       /* the defines stand in it as the defaults of its dims */
    Checkpoint *checkpoint; /* the weights that it reads */
    DType float_type;       /* that it computes most of them in; DT_NONE if it has no floats */
} Translation;

typedef enum { IMPORT_NONE, IMPORT_ONNX, IMPORT_PT2 } ImportFormat;

ImportFormat import_format(const char *path); /* by its suffix */

/* A file with neither suffix is taken for ONNX. */
Translation import_translate(Arena *a, const char *path, const ImportOptions *options);

#endif
