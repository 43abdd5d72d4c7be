/* Refuses a plan that needs more memory than the user allows, and says where it goes. */
#include "base/checked.h"
#include "plan/steps.h"

#include <stdlib.h>

enum { NAMED_BUFFERS = 5 };

static const char *memory_text(Arena *a, const Memory *m)
{
    return arena_format(a, "weights %s, state %s, arena %s, staging %s", bytes_text(a, m->weights),
                        bytes_text(a, m->state), bytes_text(a, m->arena),
                        bytes_text(a, m->staging));
}

static const char *exact_bytes_text(Arena *a, int64_t bytes)
{
    return arena_format(a, "%s (%" PRId64 " bytes)", bytes_text(a, bytes), bytes);
}

static int by_falling_size(const void *left, const void *right)
{
    const Buffer *x = *(Buffer *const *)left, *y = *(Buffer *const *)right;

    return x->bytes != y->bytes ? (x->bytes < y->bytes ? 1 : -1) : x->id - y->id;
}

static _Noreturn void refuse(Arena *a, const Plan *plan, int64_t limit)
{
    const Memory *m = &plan->memory;
    const size_t count = (size_t)plan->buffers.count;
    Buffer **sorted =
        (Buffer **)arena_copy(a, (void *)plan->buffers.items, count * sizeof(Buffer *));
    Writer w = {.arena = a};

    qsort((void *)sorted, count, sizeof(Buffer *), by_falling_size);
    emit_line(&w, "the model needs %s, over the memory limit of %s", exact_bytes_text(a, m->total),
              exact_bytes_text(a, limit));
    emit_line(&w, "  %s", memory_text(a, m));
    emit(&w, "  the largest buffers:");
    for (size_t i = 0; i < count && i < NAMED_BUFFERS; i++)
        emit(&w, "\n  %12s  %-10s  %s: %s", bytes_text(a, sorted[i]->bytes),
             buffer_kind_name(sorted[i]->kind), sorted[i]->name,
             type_text(a, sorted[i]->dtype, sorted[i]->shape));
    fail("%s", writer_text(&w));
}

void plan_check_limits(Arena *a, const Plan *plan, int64_t memory_limit)
{
    const DeviceList devices = plan->program->devices;

    for (int i = 0; i < devices.count; i++) {
        const Memory *m = &plan->devices[i].memory;
        const char *note = i ? ""
                             : "\n  the first device holds all state, and the weights of kernels "
                               "that touch state, inputs or outputs";

        if (m->total > devices.items[i].budget_bytes)
            fail("device %d needs %s, over its budget of %s\n  %s%s", i,
                 exact_bytes_text(a, m->total), exact_bytes_text(a, devices.items[i].budget_bytes),
                 memory_text(a, m), note);
    }
    if (memory_limit && plan->memory.total > memory_limit)
        refuse(a, plan, memory_limit);
}
