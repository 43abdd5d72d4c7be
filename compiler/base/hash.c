#include "base/hash.h"

#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

uint64_t hash_bytes(uint64_t seed, const void *data, size_t bytes)
{
    return XXH64(data, bytes, seed);
}

uint64_t hash_text(uint64_t seed, const char *text)
{
    return hash_bytes(seed, text, strlen(text));
}

uint64_t hash_word(uint64_t seed, uint64_t word)
{
    return hash_bytes(seed, &word, sizeof word);
}
