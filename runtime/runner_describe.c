/* --describe: a program's entries, state and memory. */
#include "runner.h"

static const char *const region_names[INGOT_REGIONS] = {"weights", "state", "arena", "staging"};

static uint64_t total_bytes(const ingot_program *p)
{
    uint64_t total = 0;

    for (int r = 0; r < INGOT_REGIONS; r++)
        total += p->region_bytes[r];
    return total;
}

static void print_text(const ingot_program *p, const ingot_statistics *stats)
{
    const ingot_signature *s = &p->signature;

    printf("%s, for %s", s->name, s->target);
    for (int m = 0; m < p->machine_count; m++)
        printf("%s%s", m ? ", " : " (", p->machines[m].name);
    printf(")%s\n", p->fence_bytes ? ", guarded" : "");
    for (int e = 0; e < s->entry_count; e++) {
        const ingot_entry *entry = &s->entries[e];

        printf("\nentry %s, in %d commands\n", entry->name, p->schedules[e].command_count);
        for (int i = 0; i < entry->input_count + entry->output_count; i++)
            printf("  %-6s %s: %s\n", i < entry->input_count ? "input" : "output",
                   entry->ports[i].name, type_text(&entry->ports[i]));
    }
    for (int i = 0; i < s->state_count; i++)
        printf("%sstate %s: %s\n", i ? "" : "\n", s->states[i].name, type_text(&s->states[i]));
    puts("\nmemory in bytes");
    for (int r = 0; r < INGOT_REGIONS; r++)
        printf("  %-8s %14" PRIu64 "\n", region_names[r], p->region_bytes[r]);
    printf("  %-8s %14" PRIu64 "\n", "total", total_bytes(p));
    if (stats && stats->threads)
        printf("  and %" PRIu64 " of scratch for %d threads\n", stats->scratch_bytes,
               stats->threads);
    else if (stats)
        printf("  and about %" PRIu64 " of the driver's, for code and graphs\n",
               stats->driver_bytes);
}

static void print_tensors(const char *key, const ingot_tensor *tensors, int first, int count)
{
    printf("\"%s\": [", key);
    for (int i = 0; i < count; i++) {
        const ingot_tensor *t = &tensors[first + i];

        printf("%s{\"name\": ", i ? ", " : "");
        json_print_string(stdout, t->name);
        printf(", \"dtype\": \"%s\", \"shape\": %s}", dtype_text(t->dtype),
               strchr(type_text(t), '['));
    }
    putchar(']');
}

static void print_json(const ingot_program *p, const ingot_statistics *stats)
{
    const ingot_signature *s = &p->signature;

    printf("{\"format\": 1, \"name\": \"%s\", \"target\": \"%s\",\n \"entries\": [", s->name,
           s->target);
    for (int e = 0; e < s->entry_count; e++) {
        const ingot_entry *entry = &s->entries[e];

        printf("%s\n  {\"name\": ", e ? "," : "");
        json_print_string(stdout, entry->name);
        fputs(", ", stdout);
        print_tensors("inputs", entry->ports, 0, entry->input_count);
        fputs(", ", stdout);
        print_tensors("outputs", entry->ports, entry->input_count, entry->output_count);
        putchar('}');
    }
    fputs("],\n ", stdout);
    print_tensors("states", s->states, 0, s->state_count);
    fputs(",\n \"memory\": {", stdout);
    for (int r = 0; r < INGOT_REGIONS; r++)
        printf("\"%s\": %" PRIu64 ", ", region_names[r], p->region_bytes[r]);
    printf("\"total\": %" PRIu64 "}", total_bytes(p));
    if (stats)
        printf(",\n \"instance\": {\"arch\": \"%s\", \"threads\": %d, \"scratch_bytes\": %" PRIu64
               ", \"driver_bytes\": %" PRIu64 "}",
               stats->arch, stats->threads, stats->scratch_bytes, stats->driver_bytes);
    puts("}");
}

void describe(const ingot_program *p, const ingot_statistics *stats, bool json)
{
    (json ? print_json : print_text)(p, stats);
}
