/* Packs by playing a memory allocator: segregated free lists, with neighbours merged on release.
 * Every operation takes constant time, however many pieces are alive. */
#include "plan/puzzle.h"

enum { STEP_BITS = 3, CLASS_COUNT = 64 << STEP_BITS };

typedef struct Span {
    int64_t offset, size;
    bool free;
    struct Span *below, *above;
    struct Span *next, **link; /* in its class if free, else among those that end together */
} Span;

typedef struct {
    Arena *arena;
    Span *top; /* free and endless, and in no class */
    Span *classes[CLASS_COUNT];
} Heap;

/* Classes grow geometrically, in 2^STEP_BITS steps for each doubling. */
static int class_of(int64_t size)
{
    const int shift = 63 - __builtin_clzll((uint64_t)size | 1 << STEP_BITS) - STEP_BITS;

    return (shift << STEP_BITS) + (int)(size >> shift);
}

static void push(Span **list, Span *s)
{
    s->next = *list;
    s->link = list;
    if (s->next)
        s->next->link = &s->next;
    *list = s;
}

static void leave_class(const Heap *h, const Span *s)
{
    if (s == h->top)
        return;
    *s->link = s->next;
    if (s->next)
        s->next->link = s->link;
}

static void join_class(Heap *h, Span *s)
{
    s->free = true;
    if (s != h->top)
        push(&h->classes[class_of(s->size)], s);
}

static Span *allocate(Heap *h, int64_t size)
{
    Span *hole = h->top;
    Span *s = arena_new(h->arena, Span);

    for (int c = class_of(size); c < CLASS_COUNT && hole == h->top; c++)
        if (h->classes[c] && h->classes[c]->size >= size)
            hole = h->classes[c];
    leave_class(h, hole);
    if (hole->size == size) {
        hole->free = false;
        return hole;
    }
    *s = (Span){.offset = hole->offset, .size = size, .below = hole->below, .above = hole};
    if (s->below)
        s->below->above = s;
    hole->below = s;
    hole->offset += size;
    hole->size -= size;
    join_class(h, hole);
    return s;
}

static void absorb_below(Span *s)
{
    s->offset = s->below->offset;
    s->size += s->below->size;
    s->below = s->below->below;
    if (s->below)
        s->below->above = s;
}

static void release(Heap *h, Span *s)
{
    if (s->below && s->below->free) {
        leave_class(h, s->below);
        absorb_below(s);
    }
    if (s->above->free) {
        s = s->above;
        leave_class(h, s);
        absorb_below(s);
    }
    join_class(h, s);
}

void solve_by_sweep(Puzzle *p)
{
    Arena *a = arena_create();
    Span top = {.size = INT64_MAX, .free = true};
    Heap heap = {.arena = a, .top = &top};
    Span **ending = arena_array(a, Span *, p->sections + 1);
    int64_t *offsets = arena_array(a, int64_t, p->count);

    for (int section = 0, i = 0; section < p->sections; section++) {
        for (Span *s = ending[section], *next; s; s = next) {
            next = s->next;
            release(&heap, s);
        }
        for (; i < p->count && p->pieces[i].first == section; i++) {
            Span *s = allocate(&heap, p->pieces[i].size);

            offsets[i] = s->offset;
            push(&ending[p->pieces[i].end], s);
        }
    }
    puzzle_offer(p, offsets);
    arena_free(a);
}
