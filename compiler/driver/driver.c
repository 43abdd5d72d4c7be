/* The pipeline, as far as the plan. build.c takes it from there. */
#include "driver/driver.h"

#include "codegen/cuda/cuda.h"
#include "driver/classes.h"
#include "driver/expert_profile.h"
#include "driver/tune/tuning.h"
#include "formats/family.h"
#include "formats/gguf.h"
#include "import/import.h"
#include "weights/weights.h"

#include <stdio.h>
#include <string.h>

bool driver_is_gguf(const char *path)
{
    return path_has_suffix(path, ".gguf") && !file_is_folder(path);
}

const Config *driver_gguf_config(Arena *a, const char *path)
{
    const Bytes file = file_map(NULL, path);

    if (!gguf_is_file(file))
        fail("'%s' is not a GGUF file; if it is a Git LFS pointer, fetch it with `git lfs pull`",
             path);
    return gguf_parse(a, path, file)->config;
}

/* Where the config and the files beside it are; NULL if there is no such place. */
static const char *find_folder(Arena *a, const Options *o)
{
    if (file_is_folder(o->model))
        return o->model;
    if (driver_is_gguf(o->model) || (o->weights && driver_is_gguf(o->weights)))
        return NULL;
    return !o->weights || file_is_folder(o->weights) ? o->weights : path_folder(a, o->weights);
}

/* NULL when there is none. */
static const char *find_config(Arena *a, const Options *o, const char *folder)
{
    if (o->config)
        return file_is_folder(o->config) ? path_join(a, o->config, "config.json") : o->config;

    const char *path = folder ? path_join(a, folder, "config.json") : NULL;
    return path && file_exists(path) ? path : NULL;
}

/* Makes the shipped source for a Hugging Face folder or a GGUF file the model. */
static void choose_source(Arena *a, LangOptions *lang, const char *config_path)
{
    const char *model = lang->path;

    if (!lang->config)
        fail("'%s' has no config.json to choose a source by; %s", lang->folder,
             file_is_folder(path_join(a, lang->folder, "snapshots"))
                 ? "name one of the folders in its 'snapshots'"
                 : "name an .ingot file, and give the checkpoint with --weights");

    const Embedded *source = family_source(a, lang->config, config_path ? config_path : model);
    fprintf(stderr, "ingot: note: '%s' is computed by %s; 'ingot source' prints it\n", model,
            path_name(source->path));
    lang->path = source->path;
    lang->text = source->text;
}

const Define *driver_defines(Arena *a, TextList texts)
{
    Define *defines = arena_array(a, Define, texts.count);

    for (int i = 0; i < texts.count; i++) {
        const size_t length = strcspn(texts.items[i], "=");

        defines[i] = (Define){arena_text(a, texts.items[i], length), texts.items[i] + length + 1};
    }
    return defines;
}

static void dump_graph(void *context, int number, const char *pass, const char *text)
{
    const Compilation *c = context;

    driver_dump(c, arena_format(c->arena, "%02d-%s.txt", number, pass), text);
}

static void find_experts(Compilation *c)
{
    const TextList profiles = c->options.expert_profiles;

    c->experts = experts_find(c->graph);
    if (c->options.tiered && !c->experts.layers.count)
        warn_at(NULL, "--expert-budget does nothing: the model routes among no weights");
    for (int i = 0; i < profiles.count; i++)
        expert_profile_add(c->arena, profiles.items[i], c->experts.layers);
}

static bool any_holds_codes(PortList ports)
{
    for (int i = 0; i < ports.count; i++)
        if (ports.items[i].codes)
            return true;
    return false;
}

static bool has_cache_of_codes(const Graph *g)
{
    for (int i = 0; i < g->entries.count; i++)
        if (any_holds_codes(g->entries.items[i].inputs))
            return true;
    return any_holds_codes(g->states);
}

Compilation *driver_load(Arena *a, const Options *options)
{
    Compilation *c = arena_new(a, Compilation);
    const Define *defines = driver_defines(a, options->defines);
    const char *folder = find_folder(a, options), *config = find_config(a, options, folder);
    Translation imported = {0};
    LangOptions lang = {
        .path = options->model,
        .defines = defines,
        .define_count = options->defines.count,
        .varied = options->varied,
        .bound = options->bound,
        .poisons = options->guard,
        .entries = options->entries,
        .folder = folder,
        .config = config ? config_read(a, config) : NULL,
        .quantize_bits = options->quantize.bits,
        .quantizes_inputs = options->quantizes_inputs,
        .cache_e4m3 = options->cache_e4m3,
    };

    *c = (Compilation){.arena = a, .options = *options};
    if (!config && driver_is_gguf(options->model))
        lang.config = driver_gguf_config(a, options->model);
    if (file_is_folder(options->model) || driver_is_gguf(options->model)) {
        choose_source(a, &lang, config);
    } else if (import_format(options->model)) {
        const ImportOptions given = {
            .defines = defines,
            .define_count = options->defines.count,
            .varied = options->varied,
            .bound = options->bound,
            .past_as_state = options->past_as_state,
            .old_layout = options->old_layout,
        };

        imported = import_translate(a, options->model, &given);
        lang.text = imported.text;
        lang.define_count = 0;
        lang.varied.count = 0; /* the source says so */
    }
    if (options->weights)
        c->checkpoint = checkpoint_open(a, options->weights);
    else if (!options->random_weights)
        c->checkpoint = imported.checkpoint;
    if (!lang.config && c->checkpoint)
        lang.config = c->checkpoint->config;
    if (!options->storage)
        c->options.storage = c->checkpoint && imported.float_type != DT_F32
                                 ? checkpoint_float_type(c->checkpoint)
                                 : DT_F32;
    lang.checkpoint = c->checkpoint;
    lang.storage = c->options.storage;
    c->source = lang;

    Evaluation *evaluation = lang_begin(a, &c->source);
    classes_add(a, evaluation, &options->target, c->options.storage, options->classes);
    c->graph = lang_graph(evaluation);
    if (options->cache_e4m3 && !has_cache_of_codes(c->graph))
        fail("--cache-dtype has nothing to change: the model declares no state as `cache_dtype`");
    if (options->tiered || options->devices.count > 1)
        find_experts(c);
    return c;
}

/* See PlanOptions.lax. */
static const Plan *plan_lax(const Compilation *c)
{
    Compilation *lax = arena_copy(c->arena, c, sizeof *c);

    lax->source.lax = lax->source.quiet = true;
    lax->options.tuning = lax->options.dump_folder = NULL;
    lax->options.memory_limit = 0;
    lax->graph = lang_evaluate(c->arena, &lax->source);
    if (c->experts.layers.count)
        find_experts(lax);
    driver_plan(lax);
    return lax->plan;
}

static PassOptions pass_options(Compilation *c)
{
    const Options *o = &c->options;

    return (PassOptions){
        .target = o->target,
        .storage = o->storage,
        .quantize = o->quantize,
        .quantizes_inputs = o->quantizes_inputs,
        .ranks = o->ranks,
        .unfused = o->unfused,
        .old_layout = o->old_layout,
        .lax = c->source.lax,
        .dump = o->dump_folder ? dump_graph : NULL,
        .dump_context = c,
    };
}

const Graph *driver_reference(Compilation *c, Arena *a, const LangOptions *source)
{
    const PassOptions passes = pass_options(c);
    Graph *g = lang_evaluate(a, source);

    passes_round_inputs(g, &passes);
    return g;
}

void driver_plan(Compilation *c)
{
    const Options *o = &c->options;
    const PassOptions passes = pass_options(c);
    Tuning *tuning = o->tuning ? tuning_read(c->arena, o->tuning) : NULL;

    c->program = passes_run(c->graph, &passes);

    const bool strict =
        c->graph->indices_guard || c->graph->narrowed || c->graph->unchecked || c->program->strict;
    const PlanOptions plan = {
        .memory_limit = o->memory_limit,
        .guard = o->guard,
        .serial = o->serial,
        .devices = o->devices,
        .choose = tuning ? tuning_choose : NULL,
        .choose_context = tuning,
        .lax = c->source.path && strict && !c->graph->dims.count ? plan_lax(c) : NULL,
    };

    if (c->experts.layers.count)
        experts_place(c->program, &c->experts, o->tiered ? o->expert_budget : INT64_MAX);
    c->plan = plan_create(c->arena, c->program, &plan);
    if (o->target.kind == TARGET_CUDA)
        cuda_share_code(c->arena, c->plan);
    if (tuning)
        tuning_report_misses(tuning);
}

void driver_dump(const Compilation *c, const char *name, const char *text)
{
    if (!c->options.dump_folder)
        return;
    folder_create(c->arena, c->options.dump_folder);
    file_write_text(c->arena, path_join(c->arena, c->options.dump_folder, name), text);
}

void driver_require_weights(const Compilation *c)
{
    if (c->checkpoint || c->options.random_weights || !c->graph->weights.count)
        return;

    const Weight *w = c->graph->weights.items[0];
    fail_at(w->loc, "the model reads '%s'; give --weights FILE|DIR or --random-weights", w->path);
}

void driver_write_weights(const Compilation *c, const char *path)
{
    driver_require_weights(c);
    weights_write(c->plan, &(WeightSource){.checkpoint = c->checkpoint, .seed = c->options.seed},
                  path);
}
