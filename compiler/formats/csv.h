/* Comma-separated values as people and spreadsheets save them: with commas, semicolons, tabs or
 * bars between fields, any line ends, quotes, padding, empty rows and titles above the header. */
#ifndef INGOT_FORMATS_CSV_H
#define INGOT_FORMATS_CSV_H

#include "base/diag.h"
#include "base/writer.h"

typedef struct {
    const char *text; /* without its quotes and padding */
    int line, column;
} CsvField;

typedef List(CsvField) CsvRow;

typedef struct {
    const Source *source;
    CsvRow header;
    List(CsvRow) rows; /* those that are not empty, each as long as the header */
} Csv;

/* The header is the first row that names every one of `columns`, in any order and case. */
Csv csv_read(Arena *a, const char *path, const char *const *columns, int column_count);

int csv_column(CsvRow header, const char *name); /* -1 when there is none */
Loc csv_loc(const Csv *csv, CsvField field);

/* A whole number, also as "1024.0", "1e6" or "1,048,576". Refuses what has two readings. */
int64_t csv_integer(const Csv *csv, CsvRow row, int column);

/* A field of a comma-separated row, quoted if it has to be. */
void csv_emit_field(Writer *w, const char *text);

#endif
