/* --bench and --profile. Calls run back to back on inputs that are already on the device, in
 * batches that each start from the same state. */
#include "../clock.h"
#include "runner.h"

enum {
    BATCH_US = 4000,
    MOST_CALLS = 256,
    MOST_CALLS_WITH_STATE = 16, /* so that a cache stays about as full as it was given */
    WARM_UP_US = 100000,
    BENCH_US = 500000,
    FEWEST_BATCHES = 7,
    MOST_BATCHES = 1001,
    PREFIX_ROUNDS = 3,
    SMALL_STATE_BYTES = 1 << 20,
};

typedef struct {
    const Run *run;
    int index; /* of the schedule that has room for its sizes */
    const ingot_schedule *schedule;
    char *state;       /* as it was at the start */
    int integer_limit; /* of made-up inputs; -1 when all were given */
    int calls;         /* in a batch */
} Timer;

static void restore_state(const Timer *t)
{
    require(t->run, ingot_write(t->run->model, INGOT_STATE, 0, t->state,
                                t->run->program->region_bytes[INGOT_STATE]));
}

static ingot_status time_batch(const Timer *t, int calls, double *us)
{
    restore_state(t);
    return ingot_time(t->run->model, t->index, t->schedule->command_count, calls, us);
}

static double time_whole(const Timer *t)
{
    double us;

    require(t->run, time_batch(t, t->calls, &us));
    return us;
}

/* Nothing says which integers are valid ids or lengths, so smaller ones are tried until the model
 * takes them. */
static void stage_inputs(Timer *t)
{
    static const int limits[] = {1000, 100, 10, 1, 0};
    const Run *run = t->run;
    ingot_status status = INGOT_FAULT;
    double us;

    t->integer_limit = -1;
    for (size_t attempt = 0; status == INGOT_FAULT && attempt < sizeof limits / sizeof *limits;
         attempt++) {
        for (int i = 0; i < run->inputs.count; i++) {
            Tensor *input = &run->inputs.items[i];

            if (!run->given[i])
                ingot_tensor_randomize(input, i + 1, t->integer_limit = limits[attempt]);
            require(run, ingot_write(run->model, INGOT_STAGING,
                                     run->program->buffers[t->schedule->ports[i]].offset,
                                     input->data, input->type.bytes));
        }
        status = time_batch(t, 1, &us);
    }
    if (status == INGOT_FAULT && t->integer_limit >= 0)
        fputs("The model refuses made-up inputs; give real ones with --input.\n", stderr);
    require(run, status);
}

/* A batch must also be short enough not to fill a cache. */
static void choose_calls(Timer *t)
{
    const int most = t->run->program->signature.state_count ? MOST_CALLS_WITH_STATE : MOST_CALLS;
    double us;

    t->calls = 1;
    us = ingot_rank_agreed(t->run, time_whole(t));
    t->calls = us * most < BATCH_US ? most : (int)(BATCH_US / us) + 1;
    while (t->calls > 1 && time_batch(t, t->calls, &us) == INGOT_FAULT)
        t->calls /= 2;
}

static double since_us(const Run *run, double start_us)
{
    return ingot_rank_agreed(run, ingot_now_us() - start_us);
}

static Timer start_timer(const Run *run)
{
    const uint64_t state_bytes = run->program->region_bytes[INGOT_STATE];
    Timer t = {.run = run, .state = allocate(state_bytes)};

    require(run, ingot_prepare(run->model, run->entry, run->sizes, &t.index));
    t.schedule = &run->program->schedules[t.index];
    require(run, ingot_read(run->model, INGOT_STATE, 0, t.state, state_bytes));
    stage_inputs(&t);
    choose_calls(&t);
    for (const double start = ingot_now_us(); since_us(run, start) < WARM_UP_US;)
        time_whole(&t);
    return t;
}

static bool wants_more(const Run *run, int done, double start_us)
{
    return done < FEWEST_BATCHES || (done < MOST_BATCHES && since_us(run, start_us) < BENCH_US);
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values, int count)
{
    qsort(values, count, sizeof *values, ascending);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

static const char *entry_name(const Run *run)
{
    return run->program->signature.entries[run->entry].name;
}

static void note_inputs(const Timer *t)
{
    if (t->integer_limit >= 0)
        printf("Inputs not given were made up: floats in [0, 1), integers from %d to %d.\n",
               t->integer_limit > 0, t->integer_limit);
}

void bench(Run *run)
{
    const Timer t = start_timer(run);
    double us[MOST_BATCHES];
    int count = 0;

    for (const double start = ingot_now_us(); wants_more(run, count, start); count++)
        us[count] = time_whole(&t);
    restore_state(&t);

    const double middle = median(us, count);

    if (run->json) {
        fputs("{\"format\": 1, \"entry\": ", stdout);
        ingot_json_print_string(stdout, entry_name(run));
        ingot_sizes_print_json(stdout, run);
        printf(", \"median_us\": %.3f, \"min_us\": %.3f, \"max_us\": %.3f, \"batches\": %d, "
               "\"calls_per_batch\": %d}\n",
               middle, us[0], us[count - 1], count, t.calls);
        return;
    }
    fputs(entry_name(run), stdout);
    ingot_sizes_print(stdout, run);
    printf(": %.2f us a call (median of %d batches of %d; least %.2f, most %.2f)\n", middle, count,
           t.calls, us[0], us[count - 1]);
    note_inputs(&t);
}

/* Profiles. */

/* Those that say how full a cache is. The cache itself takes far longer to copy than a batch. */
static void restore_small_states(const Timer *t)
{
    const ingot_program *p = t->run->program;

    for (int i = 0; i < p->signature.state_count; i++) {
        const ingot_buffer *b = &p->buffers[p->states[i]];

        if (b->bytes <= SMALL_STATE_BYTES)
            require(t->run, ingot_write(t->run->model, INGOT_STATE, b->offset, t->state + b->offset,
                                        b->bytes));
    }
}

/* Events between GPU kernels would end their overlap. So a command's time is what it adds to the
 * graph of all the commands before it, and the times add up to a real call's. */
static void time_prefixes(const Timer *t, double *command_us)
{
    double before = 0;

    for (int c = 0; c < t->schedule->command_count; c++) {
        double us[PREFIX_ROUNDS];

        for (int round = 0; round < PREFIX_ROUNDS; round++) {
            restore_small_states(t);

            const ingot_status status =
                ingot_time(t->run->model, t->index, c + 1, t->calls, &us[round]);

            require(t->run, status == INGOT_FAULT ? INGOT_OK : status);
        }

        const double through = median(us, PREFIX_ROUNDS);

        command_us[c] = through > before ? through - before : 0;
        before += command_us[c];
    }
}

/* CPU kernels do not overlap. */
static void time_steps(const Timer *t, double *command_us)
{
    const int count = t->schedule->command_count;
    double *us = allocate((size_t)count * MOST_BATCHES * sizeof *us);
    int rounds = 0;

    for (const double start = ingot_now_us(); wants_more(t->run, rounds, start); rounds++) {
        restore_state(t);
        for (int c = 0; c < count; c++) {
            const double begun = ingot_now_us();

            require(t->run, ingot_step(t->run->model, t->index, c));
            us[(size_t)c * MOST_BATCHES + rounds] = ingot_now_us() - begun;
        }
    }
    for (int c = 0; c < count; c++)
        command_us[c] = median(us + (size_t)c * MOST_BATCHES, rounds);
}

static const ingot_machine *machine_in_use(const Run *run)
{
    ingot_statistics stats = {.size = sizeof stats};
    const ingot_machine *m = run->program->machines;

    require(run, ingot_stats(run->model, &stats));
    while (strcmp(m->name, stats.arch) != 0)
        m++;
    return m;
}

/* The least time at the machine's nominal rates, or 0 where they are not known. */
static double floor_us(const ingot_machine *m, const ingot_kernel *k, const char **bound)
{
    const double memory = m->bytes_per_us > 0 ? k->bytes / m->bytes_per_us : 0;
    const double arithmetic = m->flops_per_us > 0 ? k->flops / m->flops_per_us : 0;

    *bound = memory >= arithmetic ? "memory" : "arithmetic";
    return memory >= arithmetic ? memory : arithmetic;
}

static void print_trace(FILE *stream, const Timer *t, const double *command_us)
{
    const ingot_machine *machine = machine_in_use(t->run);
    double at = 0;

    fprintf(stream, "{\"format\": 1, \"program\": \"%s\", \"arch\": \"%s\"",
            t->run->program->signature.name, machine->name);
    ingot_sizes_print_json(stream, t->run);
    fputs(", \"traceEvents\": [", stream);
    for (int c = 0; c < t->schedule->command_count; at += command_us[c++]) {
        const ingot_command *command = &t->schedule->commands[c];
        const ingot_kernel *k = &t->run->program->kernels[command->kernel];
        const char *bound;

        fprintf(stream,
                "%s\n {\"name\": \"%s\", \"ph\": \"X\", \"pid\": 0, \"tid\": 0, \"ts\": %.3f, "
                "\"dur\": %.3f, \"args\": {\"entry\": ",
                c ? "," : "", k->name, at, command_us[c]);
        ingot_json_print_string(stream, entry_name(t->run));
        if (t->index != t->run->entry)
            fprintf(stream, ", \"class\": %d", t->index);
        fprintf(stream, ", \"command\": %d, \"source\": ", c);
        ingot_json_print_string(stream, command->place);
        fputs(", \"problem\": ", stream);
        ingot_json_print_string(stream, k->summary);
        fprintf(stream, ", \"flops\": %.0f, \"bytes\": %.0f, \"floor_us\": %.3f}}", k->flops,
                k->bytes, floor_us(machine, k, &bound));
    }
    fputs("]}\n", stream);
}

typedef struct {
    double total_us; /* first, to sort by */
    int uses;
    const ingot_kernel *kernel;
    const char *place; /* of its first use */
} Row;

static void print_row(const Row *r, const ingot_machine *machine, double whole_us)
{
    const double each = r->total_us / r->uses;
    const char *bound;
    const double least = floor_us(machine, r->kernel, &bound);

    printf("%-16s %4d %9.2f %10.2f %5.1f%% ", r->kernel->name, r->uses, each, r->total_us,
           whole_us > 0 ? 100 * r->total_us / whole_us : 0);
    if (least > 0)
        printf("%9.2f %7.1f %-10s", least, each / least, bound);
    else
        printf("%9.1f %7.1f", each > 0 ? r->kernel->flops / each / 1e3 : 0,
               each > 0 ? r->kernel->bytes / each / 1e3 : 0);
    printf("  %s  %s\n", r->kernel->summary, r->place);
}

static void print_table(const Timer *t, const double *command_us)
{
    const ingot_program *p = t->run->program;
    const ingot_machine *machine = machine_in_use(t->run);
    Row *rows = allocate(p->kernel_count * sizeof *rows);
    double whole_us = 0;

    for (int c = t->schedule->command_count - 1; c >= 0; c--) {
        const ingot_command *command = &t->schedule->commands[c];
        Row *r = &rows[command->kernel];

        *r = (Row){r->total_us + command_us[c], r->uses + 1, &p->kernels[command->kernel],
                   command->place};
        whole_us += command_us[c];
    }
    qsort(rows, p->kernel_count, sizeof *rows, ascending);
    printf("%-16s %4s %9s %10s %6s %s  problem and source\n", "kernel", "uses", "us each",
           "us in all", "share",
           machine->bytes_per_us > 0 ? " us floor x floor bound by  " : "  GFLOP/s    GB/s");
    for (int k = p->kernel_count - 1; k >= 0; k--)
        if (rows[k].uses)
            print_row(&rows[k], machine, whole_us);
    fputs(entry_name(t->run), stdout);
    ingot_sizes_print(stdout, t->run);
    printf(": %.2f us in %d commands\n", whole_us, t->schedule->command_count);
    note_inputs(t);
}

void profile(Run *run, const char *trace_path)
{
    const Timer t = start_timer(run);
    double *command_us = allocate(t.schedule->command_count * sizeof *command_us);

    (machine_in_use(run)->capability ? time_prefixes : time_steps)(&t, command_us);
    restore_state(&t);
    if (run->json)
        print_trace(stdout, &t, command_us);
    else
        print_table(&t, command_us);
    if (trace_path) {
        FILE *out = ingot_output_open(trace_path);

        print_trace(out, &t, command_us);
        ingot_output_close(out);
    }
}
