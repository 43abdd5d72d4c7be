/* The inputs and the entry that the user names. */
#include "driver/inputs.h"

#include "base/convert.h"
#include "formats/checkpoint.h"

#include <math.h>
#include <string.h>

/* The stored tensor in the port's type, if that loses nothing. */
static Tensor fit_to_port(Arena *a, const StoredTensor *stored, const Port *port)
{
    const Tensor *given = &stored->tensor;
    const int64_t count = shape_count(port->shape);

    if (given->dtype == DT_NONE || !shape_equal(given->shape, port->shape))
        fail("input '%s' must be %s, but %s holds %s%s", port->name,
             type_text(a, port->dtype, port->shape), stored->file, stored->stored_type,
             shape_text(a, given->shape));

    const Tensor fitted = tensor_create(a, port->dtype, port->shape);
    convert_elements(given->dtype, given->data, fitted.dtype, fitted.data, count);
    for (int64_t i = 0; given->dtype != fitted.dtype && i < count; i++) {
        const Scalar old = scalar_load(given->dtype, given->data, i);
        const Scalar new = scalar_load(fitted.dtype, fitted.data, i);
        const double number = scalar_number(given->dtype, old);
        const bool same = number == scalar_number(fitted.dtype, new) &&
                          scalar_cast(fitted.dtype, given->dtype, new).i == old.i;

        if (!same && !(isnan(number) && dtype_is_float(fitted.dtype)))
            fail("input '%s' must be %s, but %s holds %s, and %g does not convert exactly",
                 port->name, dtype_name(port->dtype), stored->file, dtype_name(given->dtype),
                 number);
    }
    return fitted;
}

Tensor *inputs_read(Arena *a, const Entry *entry, TextList files)
{
    Tensor *inputs = arena_array(a, Tensor, entry->inputs.count);

    for (int i = 0; i < files.count; i++) {
        const Checkpoint *file = checkpoint_open(a, files.items[i]);

        for (int j = 0; j < entry->inputs.count; j++) {
            const StoredTensor *stored = checkpoint_find(file, entry->inputs.items[j].name);

            if (stored)
                inputs[j] = fit_to_port(a, stored, &entry->inputs.items[j]);
        }
    }
    for (int i = 0; i < entry->inputs.count; i++)
        if (!inputs[i].data)
            fail_at(entry->inputs.items[i].loc, "no --input file has '%s', which '%s' takes",
                    entry->inputs.items[i].name, entry->name);
    return inputs;
}

int inputs_find_entry(const Graph *g, const char *name)
{
    Nearest nearest = {.wanted = name};

    for (int i = 0; i < g->entries.count; i++) {
        if (strcmp(g->entries.items[i].name, name) == 0)
            return i;
        nearest_offer(&nearest, g->entries.items[i].name);
    }
    fail("the model has no entry '%s'%s", name, nearest_hint(g->arena, &nearest));
}
