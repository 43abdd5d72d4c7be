/* The entry's statements: naming their variables, evaluating them, and printing those that matter.
 */
#include "graph/evaluate.h"
#include "onnx/translator.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

enum { NAME_LENGTH = 40 };

/* "/encoder/layer.0/query/Add_1_output_0" gives "query_add". */
static const char *short_name(Arena *a, const char *name)
{
    const char *suffix = strstr(name, "_output_");
    const char *end = suffix && suffix > name ? suffix : name + strlen(name), *start = end;
    char *text = arena_array(a, char, NAME_LENGTH + 1), *next = text;

    for (int slashes = 0; start > name; start--)
        if (start[-1] == '/' && ++slashes == 2)
            break;

    const char *slash = memchr(start, '/', (size_t)(end - start));
    if (slash && slash > start && strncasecmp(start, slash + 1, (size_t)(slash - start)) == 0)
        start = slash + 1; /* not "relu_relu" */
    for (const char *c = start; c < end && next < text + NAME_LENGTH; c++) {
        if (isalnum((unsigned char)*c))
            *next++ = (char)(start > name || *name == '/' ? tolower((unsigned char)*c) : *c);
        else if (next > text && next[-1] != '_')
            *next++ = '_';
    }
    while (next > text && (next[-1] == '_' || (suffix && isdigit((unsigned char)next[-1]))))
        *--next = '\0';
    return is_identifier(text) ? text : arena_format(a, "t%s", text);
}

const char *variable_create(Translator *t, const char *name)
{
    const char *stem = short_name(t->arena, name), *variable = stem;
    void **last = table_slot_name(t->arena, &t->variables, arena_format(t->arena, "%s#", stem));
    int *number = *last ? *last : (*last = arena_new(t->arena, int));

    while (table_get_name(&t->variables, variable) || table_get_name(&t->library, variable) ||
           session_name_is_taken(t->session, variable))
        variable = arena_format(t->arena, "%s_%d", stem, ++*number);
    *table_slot_name(t->arena, &t->variables, variable) = t;
    return variable;
}

Node *symbol_node(Translator *t, const Symbol *s)
{
    return session_tensor(t->session, s->text);
}

/* A small result that no dim can change stands as its value wherever it is used. */
static Symbol *folded(Translator *t, Symbol *s)
{
    Node *n = symbol_node(t, s);

    if (s->varies || !session_is_constant(n) || !suits_literal(n->dtype, n->shape))
        return s;
    return symbol_of_literal(t, evaluate_constant(t->arena, n));
}

SymbolList statement_add(Translator *t, const char *const *names, int count, SymbolList operands,
                         const char *expression)
{
    Arena *a = t->arena;
    const char **variables = arena_array(a, const char *, count);
    Statement s = {.heading = t->heading};
    SymbolList results = {0};
    bool varies = false;

    for (int i = 0; i < operands.count; i++) {
        if (operands.items[i]) {
            list_push(a, &s.operands, operands.items[i]);
            varies |= operands.items[i]->varies;
        }
    }
    for (int i = 0; i < count; i++) {
        Symbol *result = arena_new(a, Symbol);

        result->text = variables[i] = variable_create(t, *names[i] ? names[i] : "unused");
        result->varies = varies;
        list_push(a, &s.results, result);
    }
    s.text = count ? arena_format(a, "%s = %s", spell_list(a, variables, count), expression)
                   : expression;
    session_run(t->session, s.text);
    list_push(a, &t->statements, s);
    for (int i = 0; i < count; i++)
        list_push(a, &results, folded(t, s.results.items[i]));
    return results;
}

Symbol *symbol_compute(Translator *t, const char *name, SymbolList operands, const char *expression)
{
    return statement_add(t, &name, 1, operands, expression).items[0];
}

void symbol_mark_live(Symbol *s)
{
    s->live = true;
    for (int i = 0; i < s->sources.count; i++)
        s->sources.items[i]->live = true;
}

/* One without results is a requirement. */
static bool is_live(const Statement *s)
{
    for (int i = 0; i < s->results.count; i++)
        if (s->results.items[i]->live)
            return true;
    return !s->results.count;
}

void statements_print(Translator *t, Writer *w)
{
    const Statement *all = t->statements.items;
    const char *heading = NULL;

    for (int i = t->statements.count - 1; i >= 0; i--)
        for (int j = is_live(&all[i]) ? all[i].operands.count - 1 : -1; j >= 0; j--)
            symbol_mark_live(all[i].operands.items[j]);
    for (int i = 0; i < t->statements.count; i++) {
        if (!is_live(&all[i]))
            continue;
        if (!heading || strcmp(heading, all[i].heading) != 0) {
            if (heading)
                emit_blank(w);
            if (*all[i].heading)
                emit_line(w, "# %s", all[i].heading);
            heading = all[i].heading;
        }
        emit_wrapped(w, all[i].text);
    }
}
