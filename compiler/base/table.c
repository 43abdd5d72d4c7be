#include "base/table.h"

#include "base/hash.h"

#include <string.h>

typedef struct TableEntry {
    struct TableEntry *next;
    uint64_t hash;
    void *value;
    size_t bytes;
    char key[];
} TableEntry;

static TableEntry *find(const Table *t, uint64_t hash, const void *key, size_t bytes)
{
    TableEntry *e = t->capacity ? t->buckets[hash & (t->capacity - 1)] : NULL;

    while (e && (e->hash != hash || e->bytes != bytes || memcmp(e->key, key, bytes) != 0))
        e = e->next;
    return e;
}

static void link_entry(Table *t, TableEntry *e)
{
    TableEntry **bucket = &t->buckets[e->hash & (t->capacity - 1)];

    e->next = *bucket;
    *bucket = e;
}

static void grow(Arena *a, Table *t)
{
    const Table old = *t;

    t->capacity = old.capacity ? 2 * old.capacity : 16;
    t->buckets = arena_array(a, TableEntry *, t->capacity);
    for (size_t i = 0; i < old.capacity; i++)
        for (TableEntry *e = old.buckets[i], *next; e; e = next) {
            next = e->next;
            link_entry(t, e);
        }
}

void *table_get(const Table *t, const void *key, size_t bytes)
{
    const TableEntry *e = find(t, hash_bytes(0, key, bytes), key, bytes);

    return e ? e->value : NULL;
}

void **table_slot(Arena *a, Table *t, const void *key, size_t bytes)
{
    const uint64_t hash = hash_bytes(0, key, bytes);
    TableEntry *e = find(t, hash, key, bytes);

    if (e)
        return &e->value;
    if (t->count++ == t->capacity)
        grow(a, t);
    e = arena_alloc(a, 1, sizeof(TableEntry) + bytes);
    e->hash = hash;
    e->bytes = bytes;
    memcpy(e->key, key, bytes);
    link_entry(t, e);
    return &e->value;
}

void *table_get_name(const Table *t, const char *name)
{
    return table_get(t, name, strlen(name));
}

void **table_slot_name(Arena *a, Table *t, const char *name)
{
    return table_slot(a, t, name, strlen(name));
}

void *table_get_id(const Table *t, int id)
{
    return table_get(t, &id, sizeof id);
}

void **table_slot_id(Arena *a, Table *t, int id)
{
    return table_slot(a, t, &id, sizeof id);
}

void *table_get_address(const Table *t, const void *object)
{
    return table_get(t, (const void *)&object, sizeof object);
}

void **table_slot_address(Arena *a, Table *t, const void *object)
{
    return table_slot(a, t, (const void *)&object, sizeof object);
}
