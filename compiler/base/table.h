/* A hash table from byte strings to pointers, for interning and look-up by name. It is empty when
 * zeroed, and offers no iteration, so no output can depend on its order. */
#ifndef INGOT_BASE_TABLE_H
#define INGOT_BASE_TABLE_H

#include "base/arena.h"

typedef struct {
    struct TableEntry **buckets;
    size_t count, capacity;
} Table;

void *table_get(const Table *t, const void *key, size_t bytes); /* NULL when absent */

/* The place of the key's value, which is NULL for a new key. The key is copied, and the place
 * stays valid while the table grows. */
void **table_slot(Arena *a, Table *t, const void *key, size_t bytes);

/* The same for the usual keys: a name, an id, and the address of an object. */
void *table_get_name(const Table *t, const char *name);
void **table_slot_name(Arena *a, Table *t, const char *name);
void *table_get_id(const Table *t, int id);
void **table_slot_id(Arena *a, Table *t, int id);
void *table_get_address(const Table *t, const void *object);
void **table_slot_address(Arena *a, Table *t, const void *object);

#endif
