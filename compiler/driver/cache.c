#include "driver/cache.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

/* The format's version is part of each entry's name. */
#define ENTRY_PREFIX "v1-"

enum { LIMIT_BYTES = 1 << 30, PUTS_PER_TRIM = 256 };

CacheKey cache_key_bytes(CacheKey key, const void *data, size_t count)
{
    const XXH128_hash_t part = XXH3_128bits(data, count);
    const uint64_t chain[] = {key.words[0], key.words[1], part.low64, part.high64};
    const XXH128_hash_t whole = XXH3_128bits(chain, sizeof chain);

    return (CacheKey){{whole.low64, whole.high64}};
}

CacheKey cache_key_text(CacheKey key, const char *text)
{
    return cache_key_bytes(key, text ? text : "", text ? strlen(text) + 1 : 0);
}

static const char *variable(const char *name)
{
    const char *value = getenv(name);

    return value && *value ? value : NULL;
}

const char *cache_folder(Arena *a)
{
    const char *folder = variable("INGOT_CACHE");

    if (!folder && variable("XDG_CACHE_HOME"))
        folder = path_join(a, variable("XDG_CACHE_HOME"), "ingot");
    if (!folder && variable("HOME"))
        folder = path_join(a, variable("HOME"), ".cache/ingot");
    return folder && folder_try_create(a, folder) && access(folder, W_OK) == 0 ? folder : NULL;
}

static const char *entry_path(Arena *a, const char *folder, CacheKey key)
{
    return arena_format(a, "%s/" ENTRY_PREFIX "%016" PRIx64 "%016" PRIx64, folder, key.words[0],
                        key.words[1]);
}

/* An entry is its checksum, then its value. */
Bytes cache_get(Arena *a, CacheKey key)
{
    const char *folder = cache_folder(a);
    FILE *file = folder ? fopen(entry_path(a, folder, key), "rbe") : NULL;
    Bytes value = {0};
    struct stat status;
    CacheKey stored;

    if (!file)
        return value;
    if (fstat(fileno(file), &status) == 0 && fread(&stored, sizeof stored, 1, file) == 1) {
        char *data = arena_alloc(a, (size_t)status.st_size, 1);
        const size_t count = fread(data, 1, (size_t)status.st_size - sizeof stored, file);
        const CacheKey computed = cache_key_bytes(key, data, count);

        if (memcmp(&stored, &computed, sizeof stored) == 0)
            value = (Bytes){data, count};
        futimens(fileno(file), NULL); /* its time is that of its last use */
    }
    fclose(file);
    return value;
}

static bool is_entry_name(const char *name)
{
    return text_starts_with(name, ENTRY_PREFIX) &&
           strspn(name + strlen(ENTRY_PREFIX), "0123456789abcdef") == 2 * sizeof(CacheKey);
}

typedef struct {
    const char *path;
    struct stat status;
} StoredEntry;

static int newest_first(const void *left, const void *right)
{
    const StoredEntry *a = left, *b = right;

    return (a->status.st_mtime < b->status.st_mtime) - (a->status.st_mtime > b->status.st_mtime);
}

/* Drops the entries that have gone unused the longest, down to the limit. */
static void trim(Arena *a, const char *folder)
{
    const TextList names = folder_list(a, folder);
    StoredEntry *entries = arena_array(a, StoredEntry, names.count);
    size_t count = 0;
    int64_t bytes = 0;

    for (int i = 0; i < names.count; i++) {
        entries[count].path = path_join(a, folder, names.items[i]);
        count +=
            is_entry_name(names.items[i]) && stat(entries[count].path, &entries[count].status) == 0;
    }
    qsort(entries, count, sizeof *entries, newest_first);
    for (size_t i = 0; i < count; i++)
        if ((bytes += entries[i].status.st_size) > LIMIT_BYTES)
            unlink(entries[i].path);
}

/* Not through a Draft, whose failures are errors. */
void cache_put(Arena *a, CacheKey key, Bytes value)
{
    const char *folder = cache_folder(a);

    if (!folder)
        return;

    const char *path = entry_path(a, folder, key);
    const char *temporary = arena_format(a, "%s.%d", path, (int)getpid());
    const CacheKey checksum = cache_key_bytes(key, value.data, value.count);
    FILE *file = fopen(temporary, "wbe");

    if (!file)
        return;

    const bool written = fwrite(&checksum, sizeof checksum, 1, file) == 1 &&
                         fwrite(value.data, 1, value.count, file) == value.count;
    if (fclose(file) != 0 || !written || rename(temporary, path) != 0)
        unlink(temporary);
    if (key.words[0] % PUTS_PER_TRIM == 0)
        trim(a, folder);
}
