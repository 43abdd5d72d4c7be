/* Builds indented text in memory. Start one as `Writer w = {.arena = a}`. */
#ifndef INGOT_BASE_WRITER_H
#define INGOT_BASE_WRITER_H

#include "base/text.h"

typedef struct {
    Arena *arena;
    char *text;
    size_t length, capacity;
    int depth; /* levels of indentation for the lines that follow */
} Writer;

const char *writer_text(const Writer *w);
void writer_truncate(Writer *w, size_t length);

void emit_bytes(Writer *w, const void *bytes, size_t count); /* as they are, never indented */
void emit(Writer *w, const char *format, ...) PRINTF_LIKE(2, 3);
void emit_line(Writer *w, const char *format, ...) PRINTF_LIKE(2, 3);
void emit_blank(Writer *w);

/* A line that ends in " {", and the matching "}" followed by `suffix`. */
void emit_open(Writer *w, const char *format, ...) PRINTF_LIKE(2, 3);
void emit_close(Writer *w, const char *suffix);

#endif
