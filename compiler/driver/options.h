/* What the user asks of a compilation. */
#ifndef INGOT_DRIVER_OPTIONS_H
#define INGOT_DRIVER_OPTIONS_H

#include "base/system/file.h"
#include "passes/passes.h"

typedef struct {
    const char *model; /* the path of a source, an export or a Hugging Face folder */
    const char *name;  /* of the program: an identifier */

    const char *weights; /* a file or folder, or NULL */
    bool random_weights;
    uint64_t seed;
    const char *config; /* NULL: the config.json beside the weights, if there is one */
    TextList defines;   /* each "NAME=VALUE" */
    TextList entries;   /* to build; empty for all */
    bool past_as_state; /* of an ONNX model */

    TextList varied; /* dims whose values are bounds */
    int classes;     /* of each entry; 0 for those that are worth it */
    int64_t bound;   /* of sizes that depend on data and have none; or 0 */

    Target target;
    DType storage;         /* DT_NONE: the checkpoint's */
    QuantFormat quantize;  /* 0 bits for none */
    bool quantizes_inputs; /* of products too */
    bool cache_e4m3;       /* --cache-dtype fp8 */
    bool old_layout;       /* --old-layout */
    int64_t memory_limit;  /* 0 for none */
    const char *tuning;    /* a file that `ingot tune` wrote, or NULL */

    bool tiered; /* --expert-budget was given */
    int64_t expert_budget;
    TextList expert_profiles; /* files that --record-experts wrote */
    DeviceList devices;
    int ranks; /* --tensor-parallel; 0 without it */

    const char *dump_folder; /* or NULL */
    bool unfused, guard, serial;
} Options;

#endif
