/* A 64-bit hash that is the same on every machine. Files store its values, so it cannot change. */
#ifndef INGOT_BASE_HASH_H
#define INGOT_BASE_HASH_H

#include <stddef.h>
#include <stdint.h>

/* An earlier hash as the `seed` chains them. */
uint64_t hash_bytes(uint64_t seed, const void *data, size_t bytes);
uint64_t hash_text(uint64_t seed, const char *text);
uint64_t hash_word(uint64_t seed, uint64_t word);

#endif
