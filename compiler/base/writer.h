/* Builds indented text in memory. Start one as `Writer w = {.arena = a}`. */
#ifndef INGOT_BASE_WRITER_H
#define INGOT_BASE_WRITER_H

#include "base/arena.h"

typedef struct {
    Arena *arena;
    char *text;
    size_t length, capacity;
    int depth; /* levels of indentation for the lines that follow */
} Writer;

const char *writer_text(const Writer *w);

void emit_bytes(Writer *w, const void *bytes, size_t count); /* as they are, never indented */
void emit(Writer *w, const char *format, ...) PRINTF_LIKE(2, 3);
void emit_line(Writer *w, const char *format, ...) PRINTF_LIKE(2, 3);
void emit_blank(Writer *w);

/* A line that ends in " {", and the matching "}" followed by `suffix`. */
void emit_open(Writer *w, const char *format, ...) PRINTF_LIKE(2, 3);
void emit_close(Writer *w, const char *suffix);

/* Names from users' files stay data. A C string literal, with its quotes; text that is safe inside
 * a comment of either kind; and the nearest thing to an identifier, which may still be a keyword
 * or clash with another. */
const char *text_as_literal(Arena *a, const char *text);
const char *text_as_comment(Arena *a, const char *text);
const char *text_as_identifier(Arena *a, const char *text);

const char *bytes_text(Arena *a, int64_t bytes); /* "512 B", "1.50 MiB" */

#endif
