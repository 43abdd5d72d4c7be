#include "driver/publish.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define SIGNATURE "by Ingot" /* in the first line of each generated source */

/* A build holds one of these, as its target decides. */
static const char *const kernel_suffixes[] = {".cu", ".cpu.c"};

static const char *named(Arena *a, const char *folder, const char *name, const char *suffix)
{
    return path_join(a, folder, arena_format(a, "%s%s", name, suffix));
}

static bool is_generated(const char *path)
{
    FILE *file = fopen(path, "re");
    char line[512];

    if (!file)
        return false;

    const bool signed_by_us = fgets(line, sizeof line, file) && strstr(line, SIGNATURE);
    fclose(file);
    return signed_by_us;
}

_Noreturn static void refuse(const char *path)
{
    fail("the build would replace '%s', which Ingot did not write; choose another folder with -o",
         path);
}

void publish_check(Arena *a, const char *folder, const char *name)
{
    const char *const sources[] = {path_join(a, folder, "Makefile"), named(a, folder, name, ".h"),
                                   named(a, folder, name, ".c")};
    const char *const others[] = {"", ".cu", ".cpu.c", ".parts"};

    for (int i = 0; i < COUNT(sources); i++)
        if (file_exists(sources[i]) && !is_generated(sources[i]))
            refuse(sources[i]);

    /* Beside a generated source or plan, the program's other names are ours too. */
    if (!file_exists(sources[2]) && !file_exists(named(a, folder, name, ".plan.json")))
        for (int i = 0; i < COUNT(others); i++)
            if (file_exists(named(a, folder, name, others[i])))
                refuse(named(a, folder, name, others[i]));
    if (file_is_folder(path_join(a, folder, name)))
        refuse(path_join(a, folder, name));
}

/* The renames take microseconds. Only SIGKILL can come between two of them, and every file is then
 * still whole, and a program refuses weights that were prepared for another. */
void publish(Arena *a, const char *scratch, const char *folder, const char *name)
{
    const TextList files = folder_list(a, scratch);
    const int lock = folder_lock(folder, true);
    sigset_t all, before;

    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &before);
    for (int i = 0; i < COUNT(kernel_suffixes); i++)
        if (!file_exists(named(a, scratch, name, kernel_suffixes[i])))
            unlink(named(a, folder, name, kernel_suffixes[i]));
    for (int i = 0; i < files.count; i++) {
        const char *from = path_join(a, scratch, files.items[i]);
        const char *to = path_join(a, folder, files.items[i]);

        if (file_is_folder(from) && file_is_folder(to))
            file_rename(to, arena_format(a, "%s.replaced", from));
        file_rename(from, to);
    }
    sigprocmask(SIG_SETMASK, &before, NULL);
    folder_unlock(lock);
}
