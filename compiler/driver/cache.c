#include "driver/cache.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

/* The format's version is part of each entry's name. */
#define ENTRY_PREFIX "v1-"

enum { DAY_SECONDS = 24 * 60 * 60, KEPT_DAYS = 30 };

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

static bool is_older(const char *path, time_t seconds)
{
    struct stat status;

    return stat(path, &status) != 0 || time(NULL) - status.st_mtime > seconds;
}

/* Once a day, drops the entries that have long gone unused. */
static void trim(Arena *a, const char *folder)
{
    const char *stamp = path_join(a, folder, "trimmed");
    FILE *file = is_older(stamp, DAY_SECONDS) ? fopen(stamp, "we") : NULL;

    if (!file)
        return;
    fclose(file);

    const TextList names = folder_list(a, folder);
    for (int i = 0; i < names.count; i++) {
        const char *path = path_join(a, folder, names.items[i]);

        if (strncmp(names.items[i], ENTRY_PREFIX, strlen(ENTRY_PREFIX)) == 0 &&
            is_older(path, KEPT_DAYS * DAY_SECONDS))
            unlink(path);
    }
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
    trim(a, folder);
}
