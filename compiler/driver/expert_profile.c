#include "driver/expert_profile.h"

#include "base/checked.h"
#include "formats/json.h"

#include <string.h>

enum { FORMAT = 1 };

static void add_layer(const Loc *loc, const json_t *counts, int index, const ExpertLayer *layer)
{
    if (json_array_size(counts) != (size_t)layer->count)
        fail_at(loc, "this profile is another model's: layer %d has %zu experts, not %d", index,
                json_array_size(counts), layer->count);
    for (int i = 0; i < layer->count; i++) {
        int64_t count;

        if (!json_whole_number(json_array_get(counts, (size_t)i), &count) || count < 0)
            fail_at(loc, "the uses of expert %d of layer %d are not a count", i, index);
        layer->uses[i] = checked_add(loc, layer->uses[i], count);
    }
}

void expert_profile_add(Arena *a, const char *path, ExpertLayerList layers)
{
    const Source *source = file_read_source(a, NULL, path, JSON_LIMIT_BYTES);
    const json_t *profile =
        json_parse_object(a, source, (Bytes){source->text, strlen(source->text)}, 0);
    const json_t *uses = json_object_get(profile, "uses");
    const Loc loc = {.source = source};

    if (json_number_value(json_object_get(profile, "format")) != FORMAT || !json_is_array(uses))
        fail_at(&loc, "this is not an expert profile of format %d; --record-experts writes one",
                FORMAT);
    if (json_array_size(uses) != (size_t)layers.count)
        fail_at(&loc, "this profile is another model's: it has %zu layers of experts, not %d",
                json_array_size(uses), layers.count);
    for (int i = 0; i < layers.count; i++)
        add_layer(&loc, json_array_get(uses, (size_t)i), i, &layers.items[i]);
}
