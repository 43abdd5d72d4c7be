/* Source positions and errors. Bad input ends the process with a message and status 1;
 * a broken invariant aborts. */
#ifndef INGOT_BASE_DIAG_H
#define INGOT_BASE_DIAG_H

#include "base/arena.h"

typedef struct {
    const char *path;
    const char *text; /* terminated, without a BOM; NULL for a binary file */
    bool library;     /* part of the standard library */
} Source;

/* A place in a source, and the calls that led there. */
typedef struct Loc {
    const Source *source;
    int line, column;         /* from 1, the column in bytes; 0 when unknown */
    const char *function;     /* the function that holds this place, or NULL */
    const struct Loc *caller; /* where that function was called */
} Loc;

/* The innermost place of the chain that the user wrote. */
const Loc *loc_in_model(const Loc *loc);

/* "file:line:column" of loc_in_model, with the file's name but not its folder, so that output
 * does not depend on where a model is kept. Empty for NULL. */
const char *loc_text(Arena *a, const Loc *loc);

/* These print the position, the source line, a caret and the calls. `loc` may be NULL. */
_Noreturn void fail_at(const Loc *loc, const char *format, ...) PRINTF_LIKE(2, 3);
void warn_at(const Loc *loc, const char *format, ...) PRINTF_LIKE(2, 3);
#define fail(...) fail_at(NULL, __VA_ARGS__)

/* While a trap is set, this thread's errors go to `handler` unprinted. It must not return, and
 * the message lasts only until it leaves. For callers that collect errors, and for fuzzers. */
typedef struct {
    void (*handler)(void *context, const Loc *loc, const char *message);
    void *context;
} Trap;

Trap diag_trap(Trap trap); /* returns the trap that was set before */

_Noreturn void bug_at(const char *file, int line, const char *format, ...) PRINTF_LIKE(3, 4);
#define BUG(...) bug_at(__FILE__, __LINE__, __VA_ARGS__)
#define ASSERT(condition) ((condition) ? (void)0 : BUG("%s does not hold", #condition))

/* Finds the name nearest to a misspelt one: set `wanted`, offer each candidate, ask for the hint.
 */
typedef struct {
    const char *wanted, *best;
    int distance;
} Nearest;

void nearest_offer(Nearest *n, const char *candidate);
const char *nearest_hint(Arena *a, const Nearest *n); /* "; did you mean 'x'?" or "" */

#endif
