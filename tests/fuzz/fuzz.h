/* What the two fuzzers share. Each holds several targets, and INGOT_FUZZ names the one to run.
 * A target may refuse its input; only a crash, an abort or a sanitizer's report is a finding. */
#ifndef INGOT_TESTS_FUZZ_H
#define INGOT_TESTS_FUZZ_H

#include <stddef.h>

typedef struct {
    const char *data; /* not terminated */
    size_t bytes;
    const char *path; /* of a file with the same contents */
} Sample;

typedef struct {
    const char *name;
    void (*read)(Sample sample);
} FuzzTarget;

extern const FuzzTarget fuzz_targets[]; /* ended by one without a name */

void fuzz_prepare(void); /* before each sample */
void fuzz_clean_up(void);

_Noreturn void fuzz_refuse(void); /* leaves the target, as exiting would leave the program */

#endif
