/* The search. Entries are tuned one after another, and within one, a kernel at a time while the
 * others keep their best so far: what wins alone is often not what wins between its neighbours.
 *
 * Candidates are taken in the cost model's order, more of them for the kernels that take more of a
 * call. Each round compiles a batch on every core, then times it while the machine is quiet. */
#include "driver/tune/tune.h"

#include "base/checked.h"
#include "base/system/parallel.h"
#include "codegen/host/host.h"
#include "driver/inputs.h"
#include "driver/nvrtc.h"
#include "driver/tune/tuning.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { CANDIDATES_PER_CORE = 4, FINALISTS = 4, PROGRESS_UNITS_PER_SECOND = 1000 };

static const double least_gain = 0.001;  /* of a call; anything less is taken for noise */
static const double search_share = 0.85; /* of an entry's time; the finals have the rest */

typedef enum { UNTRIED, TIMED, NOT_COMPILED, NOT_LAUNCHED, WRONG } Verdict;

typedef struct {
    struct Subject *subject;
    const Solution *solution;
    double priority;
    const Image *image;
    const ingot_code *code; /* NULL for the solution that the program was built with */
    Verdict verdict;
    double change_us; /* for each use, against that solution */
} Candidate;

typedef List(Candidate *) CandidateList;

/* A kernel being tuned. */
typedef struct Subject {
    const Kernel *kernel;
    const Command *first_use;
    int uses;
    CandidateList candidates; /* in the cost model's order */
    Candidate *built, *best;
} Subject;

typedef struct {
    Arena *arena;
    const Compilation *compilation;
    const TuneOptions *options;
    Writer *report;
    Instance *instance;
    int machine_index;
    const Machine *machine;
    Tuning *tuning;
    bool *claimed; /* by Kernel.id: an earlier entry has tuned it */

    Progress *progress;
    double progress_s; /* the time that it has been told of */

    /* Of the entry in hand. */
    Trial *trial;
    List(Subject *) subjects;
    const Candidate *on_trial;
} Tuner;

static bool has_time(Tuner *t, double deadline_s)
{
    const double now = clock_seconds();
    const int64_t units = (int64_t)((now - t->progress_s) * PROGRESS_UNITS_PER_SECOND);

    t->progress_s += (double)units / PROGRESS_UNITS_PER_SECOND;
    progress_advance(t->progress, units);
    return now < deadline_s;
}

/* Finding what to try. */

static Subject *subject_create(const Tuner *t, const Command *command)
{
    Arena *a = t->arena;
    const Kernel *k = command->kernel;
    const SolutionList solutions = target_solutions(a, t->machine, k);
    const char *built = solution_text(a, k->solutions[t->machine_index]);
    Subject *s = arena_new(a, Subject);

    *s = (Subject){.kernel = k, .first_use = command};
    for (int i = 0; i < solutions.count; i++) {
        Candidate *c = arena_new(a, Candidate);

        *c = (Candidate){.subject = s, .solution = solutions.items[i]};
        if (!s->built && strcmp(solution_text(a, c->solution), built) == 0)
            s->built = s->best = c;
        list_push(a, &s->candidates, c);
    }
    ASSERT(s->built);
    s->built->verdict = TIMED;
    return s;
}

static void find_subjects(Tuner *t, const Routine *routine)
{
    Subject **by_id = arena_array(t->arena, Subject *, t->compilation->plan->kernels.count);

    t->subjects.count = 0;
    for (int i = 0; i < routine->commands.count; i++) {
        const int id = routine->commands.items[i]->kernel->id;

        if (!t->claimed[id]) {
            t->claimed[id] = true;
            by_id[id] = subject_create(t, routine->commands.items[i]);
            list_push(t->arena, &t->subjects, by_id[id]);
        }
        if (by_id[id])
            by_id[id]->uses++;
    }
}

static int by_priority(const void *left, const void *right)
{
    const Candidate *a = *(Candidate *const *)left, *b = *(Candidate *const *)right;

    return (a->priority < b->priority) - (a->priority > b->priority);
}

static CandidateList queue_candidates(const Tuner *t)
{
    CandidateList queue = {0};

    for (int i = 0; i < t->subjects.count; i++) {
        const Subject *s = t->subjects.items[i];
        const double stake = sqrt(s->uses * s->built->solution->cost_us);

        for (int rank = 0; rank < s->candidates.count; rank++) {
            s->candidates.items[rank]->priority = stake / (rank + 1);
            if (s->candidates.items[rank] != s->built)
                list_push(t->arena, &queue, s->candidates.items[rank]);
        }
    }
    if (queue.count)
        qsort(queue.items, (size_t)queue.count, sizeof *queue.items, by_priority);
    queue.count = (int)min64(queue.count, t->options->tries);
    return queue;
}

/* Trying it. */

static bool install(Tuner *t, const Candidate *c)
{
    t->on_trial = c;
    return t->instance->replace_kernel(t->instance->model, c->subject->kernel->id, c->code) ==
           INGOT_OK;
}

static double time_with(Tuner *t, const Candidate *c)
{
    if (!install(t, c))
        fail("%s", t->instance->error(t->instance->model));
    return trial_time(t->trial);
}

static void record(Tuner *t, const Subject *s)
{
    Arena *a = t->arena;

    tuning_set(t->tuning, (Choice){
                              .machine = t->machine->name,
                              .key = kernel_key_text(a, t->compilation->plan->keys[s->kernel->id]),
                              .solution = solution_text(a, s->best->solution),
                              .comment = kernel_summary(a, s->kernel),
                          });
    tuning_write(t->tuning, t->options->output);
}

/* Times `c` against the best so far, which took `*best_us`. Clocks drift, so an apparent win has to
 * be repeated straight after the holder's time is taken again. */
static void challenge(Tuner *t, Candidate *c, double *best_us)
{
    Subject *s = c->subject;
    double us = time_with(t, c);

    if (us < *best_us * (1 - least_gain)) {
        *best_us = time_with(t, s->best);
        us = fmax(us, time_with(t, c));
    }
    c->verdict = isinf(us) ? WRONG : TIMED;
    c->change_us = s->best->change_us + (us - *best_us) / s->uses;
    if (us < *best_us * (1 - least_gain)) {
        s->best = c;
        *best_us = us;
        record(t, s);
    }
}

static Verdict examine(Tuner *t, Candidate *c, const Witness *witness)
{
    ingot_code code = host_code(t->arena, c->subject->kernel, c->solution);
    const Solution *planned = c->subject->kernel->solutions[t->machine_index];

    /* A build would widen its slot too. */
    if (c->solution->lone_shared_bytes && planned->shared_bytes == planned->lone_shared_bytes)
        code.shared_bytes = c->solution->lone_shared_bytes;
    code.cubin = c->image->cubin.data;
    c->code = arena_copy(t->arena, &code, sizeof code);
    if (!code.cubin)
        return NOT_COMPILED;
    if (!install(t, c))
        return NOT_LAUNCHED;
    return witness_agrees(witness) ? UNTRIED : WRONG;
}

/* Tries those of the subject's candidates that are newly compiled. */
static void try_compiled(Tuner *t, Subject *s, double deadline_s)
{
    Arena *scratch = arena_create();
    const Witness *witness = NULL;
    double best_us = 0;

    for (int i = 0; i < s->candidates.count && has_time(t, deadline_s); i++) {
        Candidate *c = s->candidates.items[i];

        if (!c->image || c->verdict != UNTRIED || (c->image->job && !c->image->job->ended))
            continue;
        if (!witness) {
            install(t, s->built);
            witness = witness_create(scratch, t->trial, s->first_use);
            best_us = time_with(t, s->best);
        }
        c->verdict = examine(t, c, witness);
        if (c->verdict == UNTRIED)
            challenge(t, c, &best_us);
    }
    install(t, s->best);
    arena_free(scratch);
}

static void search(Tuner *t, double deadline_s)
{
    const CandidateList queue = queue_candidates(t);
    const int batch = CANDIDATES_PER_CORE * parallel_threads();

    for (int next = 0; next < queue.count && has_time(t, deadline_s);) {
        Jobs jobs = {.arena = t->arena};

        /* A batch is cut short once half of the time left has gone into compiling it. */
        const double last_start_s = (clock_seconds() + deadline_s) / 2;
        while (next < queue.count && jobs.queue.count < batch && has_time(t, last_start_s)) {
            Candidate *c = queue.items[next++];

            c->image = nvrtc_compile(&jobs, c->subject->kernel, t->machine, c->solution);
            jobs_wait_for_room(&jobs);
        }
        jobs_wait_all(&jobs);
        for (int i = 0; i < t->subjects.count; i++)
            try_compiled(t, t->subjects.items[i], t->options->deadline_s);
    }
}

static int by_speed(const void *left, const void *right)
{
    const Candidate *a = *(Candidate *const *)left, *b = *(Candidate *const *)right;

    if ((a->verdict == TIMED) != (b->verdict == TIMED))
        return a->verdict == TIMED ? -1 : 1;
    return (a->change_us > b->change_us) - (a->change_us < b->change_us);
}

/* The fastest few meet again, now that their neighbours are settled. */
static void hold_final(Tuner *t, Subject *s, double deadline_s)
{
    const size_t count = (size_t)s->candidates.count;
    Candidate **ranked = arena_copy(t->arena, s->candidates.items, count * sizeof *ranked);
    const Candidate *holder = s->best;
    double best_us = time_with(t, holder);

    qsort(ranked, count, sizeof *ranked, by_speed);
    for (size_t i = 0; i < count && i < FINALISTS && has_time(t, deadline_s); i++)
        if (ranked[i]->verdict == TIMED && ranked[i] != holder)
            challenge(t, ranked[i], &best_us);
    install(t, s->best);
}

/* Reporting. */

static void report_subject(const Tuner *t, const Subject *s)
{
    static const char *const failures[] = {[NOT_COMPILED] = "does not compile",
                                           [NOT_LAUNCHED] = "does not load",
                                           [WRONG] = "gives wrong results"};
    Arena *a = t->arena;
    int tried = 0;

    for (int i = 0; i < s->candidates.count; i++)
        tried += s->candidates.items[i]->verdict != UNTRIED;
    emit_line(t->report, "%s (%s), used %d time%s: tried %d of %d", s->kernel->name,
              kernel_summary(a, s->kernel), s->uses, plural(s->uses), tried, s->candidates.count);
    for (int i = 0; i < s->candidates.count; i++) {
        const Candidate *c = s->candidates.items[i];
        const char *text = solution_text(a, c->solution);
        const double estimate = c->solution->cost_us;

        if (c->verdict == TIMED && (t->options->verbose || c == s->best))
            emit_line(t->report, "  %c estimated %7.2f us (%+6.2f), measured %+6.2f: %s",
                      c == s->best ? '*' : ' ', estimate, estimate - s->built->solution->cost_us,
                      c->change_us - s->built->change_us, text);
        else if (c->verdict > TIMED && (t->options->verbose || c->verdict == WRONG))
            emit_line(t->report, "  ! %s: %s", failures[c->verdict], text);
    }
}

/* A class of an entry, and the sizes that it is tuned at. */
typedef struct {
    int class;
    int64_t sizes[MAX_DIMS];
    double weight; /* in the division of time */
} Heat;

typedef List(Heat) HeatList;

/* Each class that the inputs and sizes given allow, at its bounds. Entries get equal time. */
static void add_heats(const Tuner *t, int entry, HeatList *heats)
{
    const Compilation *c = t->compilation;
    const Workload *workload = &t->options->workload;
    const Graph *g = c->graph;
    const Tensor *inputs = workload->inputs.count
                               ? inputs_read(t->arena, &g->entries.items[entry], workload->inputs)
                               : NULL;
    const int first = heats->count;
    Heat given = {0};
    double total = 0;

    inputs_read_sizes(g, workload->sizes, given.sizes);
    instance_infer_sizes(t->instance, entry, inputs, given.sizes);
    for (int class = 0; class < g->entries.count; class ++) {
        Heat s = given;

        s.class = class;
        s.weight = sqrt(1 + c->plan->schedules[class].cost_us);
        if (g->entries.items[class].sizing.entry == entry &&
            inputs_random_sizes(g, class, SIZES_LARGE, c->options.seed, s.sizes)) {
            list_push(t->arena, heats, s);
            total += s.weight;
        }
    }
    if (heats->count == first)
        fail("no sizes were found that '%s' accepts; give some with --size",
             g->entries.items[entry].name);
    for (int i = first; i < heats->count; i++)
        heats->items[i].weight /= total;
}

static void tune_heat(Tuner *t, const Heat *heat, double deadline_s)
{
    const int entry = heat->class;
    const Routine *routine = &t->compilation->program->routines.items[entry];
    const double start_s = clock_seconds();

    t->on_trial = NULL;
    t->trial = trial_create(t->compilation, t->instance, entry, heat->sizes, &t->options->workload);
    find_subjects(t, routine);

    const double before_us = trial_time(t->trial);
    search(t, start_s + search_share * (deadline_s - start_s));
    for (int i = 0; i < t->subjects.count && has_time(t, deadline_s); i++)
        hold_final(t, t->subjects.items[i], deadline_s);
    for (int i = 0; i < t->subjects.count; i++) {
        record(t, t->subjects.items[i]);
        report_subject(t, t->subjects.items[i]);
    }
    emit_line(t->report, "%s: %.1f us a call before, %.1f us after",
              entry_title(t->arena, t->compilation->graph, entry), before_us, trial_time(t->trial));
}

/* A device error cannot be recovered from, so all that is left is to say what caused it. */
static void explain_failure(void *context, const Loc *loc, const char *message)
{
    const Tuner *t = context;
    const Candidate *c = t->on_trial;

    diag_trap((Trap){0});
    if (!c || !c->code)
        fail_at(loc, "%s", message);
    fail_at(loc, "%s\nwhile trying %s as %s; '%s' keeps what was found until then", message,
            c->subject->kernel->name, solution_text(t->arena, c->solution), t->options->output);
}

static void find_machine(Tuner *t)
{
    const Target *target = &t->compilation->options.target;
    ingot_statistics stats = {.size = sizeof stats};

    instance_expect(t->instance, t->instance->stats(t->instance->model, &stats));
    while (strcmp(target->machines[t->machine_index]->name, stats.arch) != 0)
        t->machine_index++;
    t->machine = target->machines[t->machine_index];
}

void tune(const Compilation *c, const TuneOptions *options, Writer *report)
{
    Arena *a = c->arena;
    Tuner t = {.arena = a, .compilation = c, .options = options, .report = report};
    const char *only = options->workload.entry;
    const int first = only ? inputs_find_entry(c->graph, only) : 0;
    const int end =
        only || options->workload.inputs.count ? first + 1 : graph_written_entries(c->graph);
    HeatList heats = {0};
    double weight_left = end - first;

    t.tuning =
        file_exists(options->output) ? tuning_read(a, options->output) : &(Tuning){.arena = a};
    t.claimed = arena_array(a, bool, c->plan->kernels.count);
    t.instance = instance_open(c, driver_build_scratch(c));
    find_machine(&t);
    for (int entry = first; entry < end; entry++)
        if (inputs_select(c->graph, only, options->workload.inputs, entry))
            add_heats(&t, entry, &heats);
    tuning_write(t.tuning, options->output); /* to find out now if it cannot be written */

    t.progress_s = clock_seconds();
    t.progress = progress_start(
        "tuning", (int64_t)((options->deadline_s - t.progress_s) * PROGRESS_UNITS_PER_SECOND));

    const Trap outer = diag_trap((Trap){explain_failure, &t});
    for (const Heat *s = heats.items; s != list_end(heats); s++) {
        const double now = clock_seconds();

        tune_heat(&t, s, now + (options->deadline_s - now) * fmin(1, s->weight / weight_left));
        weight_left -= s->weight;
    }
    diag_trap(outer);
    progress_finish(t.progress);
    instance_close(t.instance);
}
