#include "base/writer.h"

#include <stdio.h>
#include <string.h>

const char *writer_text(const Writer *w)
{
    return w->text ? w->text : "";
}

void writer_truncate(Writer *w, size_t length)
{
    memset(w->text + length, 0, w->length - length);
    w->length = length;
}

/* Lengthens the text by `count` bytes and returns their place. The terminator is already there. */
static char *extend(Writer *w, size_t count)
{
    if (w->length + count >= w->capacity) {
        const char *old = writer_text(w);

        w->capacity = 2 * (w->length + count) + 32;
        w->text = memcpy(arena_alloc(w->arena, w->capacity, 1), old, w->length);
    }
    w->length += count;
    return w->text + w->length - count;
}

void emit_bytes(Writer *w, const void *bytes, size_t count)
{
    if (count)
        memcpy(extend(w, count), bytes, count);
}

PRINTF_LIKE(2, 0) static void emit_formatted(Writer *w, const char *format, va_list args)
{
    va_list again;

    if (!w->length || w->text[w->length - 1] == '\n')
        memset(extend(w, 4 * (size_t)w->depth), ' ', 4 * (size_t)w->depth);
    va_copy(again, args);
    const size_t count = (size_t)vsnprintf(NULL, 0, format, again);
    va_end(again);
    vsnprintf(extend(w, count), count + 1, format, args);
}

void emit(Writer *w, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    emit_formatted(w, format, args);
    va_end(args);
}

void emit_line(Writer *w, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    emit_formatted(w, format, args);
    va_end(args);
    emit_blank(w);
}

void emit_blank(Writer *w)
{
    emit_bytes(w, "\n", 1);
}

void emit_open(Writer *w, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    emit_formatted(w, format, args);
    va_end(args);
    emit_line(w, " {");
    w->depth++;
}

void emit_close(Writer *w, const char *suffix)
{
    w->depth--;
    emit_line(w, "}%s", suffix);
}
