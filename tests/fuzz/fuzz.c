/* libFuzzer's entry points. */
#include "fuzz.h"

#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);

static const FuzzTarget *target = fuzz_targets;
static jmp_buf refusal;
static int descriptor;
static char path[32];

_Noreturn void fuzz_refuse(void)
{
    longjmp(refusal, 1);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    const char *name = getenv("INGOT_FUZZ");

    (void)argc, (void)argv;
    while (target->name && (!name || strcmp(target->name, name) != 0))
        target++;
    if (!target->name) {
        fputs("INGOT_FUZZ must name one of this fuzzer's targets\n", stderr);
        exit(2);
    }
    descriptor = memfd_create("sample", 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    if (ftruncate(descriptor, (off_t)bytes) != 0 ||
        pwrite(descriptor, data, bytes, 0) != (ssize_t)bytes)
        abort();
    fuzz_prepare();
    if (!setjmp(refusal))
        target->read((Sample){(const char *)data, bytes, path});
    fuzz_clean_up();
    return 0;
}
