/* The parts of the host emitter: the typed API (host_api.c) and the tables (host_tables.c). */
#ifndef INGOT_CODEGEN_HOST_PRINT_H
#define INGOT_CODEGEN_HOST_PRINT_H

#include "codegen/host.h"

/* Copies an embedded file, with @name@ and @type@ filled in. */
void host_emit_template(Writer *w, const char *path, const char *name);

void host_emit_header(Writer *w, const Plan *plan, const char *name);
void host_emit_functions(Writer *w, const Plan *plan, const char *name);

/* Defines `ingot_plan`, a static ingot_program. */
void host_emit_tables(Writer *w, const Plan *plan, const char *name);

#endif
