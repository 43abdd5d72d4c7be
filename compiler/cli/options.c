/* The flags that describe a program, which every subcommand that compiles one shares. */
#include "cli/cli.h"

#include "base/checked.h"
#include "driver/classes.h"
#include "driver/driver.h"
#include "import/import.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_GROUP = 128, NAME_LIMIT = 200, ORDINAL_DIGITS = 4, MAX_RANKS = 1024 };

const Flag shared_flags[] = {
    {"--weights", "FILE|DIR", "a safetensors or GGUF file, or a Hugging Face folder"},
    {"--random-weights", NULL, "seeded random weights, for benchmarks and tests"},
    {"--seed", "N", "of random weights and inputs (default 0)"},
    {"--config", "FILE", "sizes as JSON (default: config.json beside the weights)"},
    {"-D", "NAME=VALUE", "replaces the value of a `dim`"},
    {"--vary", "NAME[,NAME]", "dims that take any value from 1 to the one they have"},
    {"--classes", "N", "builds each entry for this many ranges of sizes (default: by their gain)"},
    {"--bound", "N", "the most that a size can be, where only the data decides it"},
    {"--entries", "NAME[,NAME]", "builds only these entries"},
    {"--past-as-state", NULL, "makes an ONNX decoder's past and present tensors its state"},
    {"--target", "cuda|cpu", "default: cuda where a GPU is present"},
    {"--arch", "NAME[,NAME]", "such as sm_90a,sm_80 (default: this machine's)"},
    {"--dtype", "f32|tf32|f16|bf16",
     "storage of weights and activations (default: the checkpoint's)"},
    {"--quantize", "int8|int4|int2[:GROUP]",
     "quantizes the weights of products; fp8 and w8a8, their inputs too"},
    {"--fast-sums", NULL, "lets a GPU keep whole sums of FP8 products in 14 bits, not in f32"},
    {"--cache-dtype", "fp8", "storage of a decoder's keys and values (default: that of --dtype)"},
    {"--memory-limit", "SIZE", "refuses a plan that needs more, such as 512M or 2GB"},
    {"--expert-budget", "SIZE", "keeps only this much of the routed experts on the GPU"},
    {"--expert-profile", "FILE", "ranks them by what --record-experts wrote; several add up"},
    {"--devices", "GPU:SIZE[,...]",
     "spreads the weights, with a budget for each, as in 0:20G,1:20G"},
    {"--tensor-parallel", "N", "divides the model among N processes, as under mpirun -n N"},
    {"--tuning", "FILE", "takes the kernels that `ingot tune` chose"},
    {"--name", "NAME", "of the program (default: the model's file or folder)"},
    {"--guard", NULL, "fences every buffer, and names a kernel that overruns one"},
    {"--no-fusion", NULL, "a kernel for each operation"},
    {"--no-branches", NULL, "keeps every entry one chain of kernels"},
    {"--old-layout", NULL, "plans as earlier versions did, to share their weights files"},
    {"--dump", "DIR", "writes the graph after each pass, and each CUDA kernel"},
    {0},
};

/* Other tools take a checkpoint as the model. */
static const char *read_model(const Args *args)
{
    static const char *const suffixes[] = {".safetensors", ".pt", ".pth", ".bin"};
    bool is_checkpoint = false;

    for (int i = 0; i < COUNT(suffixes); i++)
        is_checkpoint |= path_has_suffix(args->operand, suffixes[i]);
    if (is_checkpoint && !file_is_folder(args->operand))
        fail("'%s' holds only weights; name its Hugging Face folder, or else an .ingot file that "
             "describes the model, and give the checkpoint with --weights",
             args->operand);
    if (strcmp(path_name(args->operand), "config.json") == 0)
        fail("'%s' is only a model's settings; name the folder that holds it", args->operand);
    return args->operand;
}

static const char *model_stem(Arena *a, const char *model)
{
    char real[PATH_MAX];

    if (file_is_folder(model) && realpath(model, real))
        return arena_format(a, "%s", path_name(real));
    return path_stem(a, model);
}

static const char *read_name(Arena *a, const Args *args)
{
    const char *given = args_text(args, "--name");
    const char *name = text_as_identifier(a, given ? given : model_stem(a, args->operand));
    const bool reserved = strcmp(name, "ingot") == 0 || text_starts_with(name, "ingot_") ||
                          strcasestr(name, "makefile");

    if (given && strcmp(given, name) != 0)
        usage_error(args, "--name needs a C identifier that starts with a letter, not '%s'", given);
    if (strlen(name) > NAME_LIMIT || (given && reserved))
        usage_error(args, "a program cannot be named '%s'; choose another with --name", name);
    return reserved ? arena_format(a, "the_%s", name) : name;
}

static Target read_target(Arena *a, const Args *args)
{
    const char *kind = args_text(args, "--target"), *archs = args_text(args, "--arch");

    if (kind && strcmp(kind, "cuda") != 0 && strcmp(kind, "cpu") != 0)
        usage_error(args, "--target is cuda or cpu, not '%s'", kind);
    if (kind ? strcmp(kind, "cpu") == 0 : archs && !text_starts_with(archs, "sm_"))
        return target_create(a, TARGET_CPU, archs);
    if (archs)
        return target_create(a, TARGET_CUDA, archs);

    const Machine *present = cuda_machine_for(driver_gpu_capability());
    return target_create(a, present || kind ? TARGET_CUDA : TARGET_CPU,
                         present ? present->name : NULL);
}

static bool read_tf32(const Args *args)
{
    const char *text = args_text(args, "--dtype");

    return text && strcmp(text, "tf32") == 0;
}

static DType read_storage(const Args *args)
{
    const char *text = args_text(args, "--dtype");
    const DType t = read_tf32(args) ? DT_F32 : text ? dtype_named(text) : DT_NONE;

    if (text && t != DT_F32 && !dtype_is_half(t))
        usage_error(args, "--dtype is f32, tf32, f16 or bf16, not '%s'", text);
    return t;
}

static bool quantizes_inputs(const Args *args)
{
    const char *text = args_text(args, "--quantize");

    return text &&
           (strcmp(text, "fp8") == 0 || strcmp(text, "fp8:128") == 0 || strcmp(text, "w8a8") == 0);
}

static bool read_cache_type(const Args *args)
{
    const char *text = args_text(args, "--cache-dtype");

    if (text && strcmp(text, "fp8") != 0)
        usage_error(args, "--cache-dtype is fp8, not '%s'; without it, the cache follows --dtype",
                    text);
    return text;
}

static QuantFormat read_quantization(const Args *args)
{
    const char *text = args_text(args, "--quantize");

    if (!text)
        return (QuantFormat){0};
    if (quantizes_inputs(args))
        return (QuantFormat){.bits = 8,
                             .group = strchr(text, ':') ? SCALE_GROUP : 0,
                             .e4m3 = text_starts_with(text, "fp8")};
    if (text_starts_with(text, "int") && text[3] && strchr("842", text[3])) {
        const int bits = text[3] - '0';
        QuantFormat format = {.bits = bits, .group = bits == 8 ? 0 : DEFAULT_GROUP};
        char *end = (char *)text + 4;

        if (*end == ':' && isdigit((unsigned char)end[1]))
            format.group = strtoll(end + 1, &end, 10);
        if (!*end && format.group <= MAX_ELEMENTS)
            return format;
    }
    usage_error(args,
                "--quantize is int8, int4 or int2, with an optional :GROUP, or fp8, fp8:128 or "
                "w8a8, not '%s'",
                text);
}

TextList args_defines(Arena *a, const Args *args)
{
    const TextList defines = args_all(a, args, "-D");

    for (int i = 0; i < defines.count; i++) {
        const char *text = defines.items[i], *equals = strchr(text, '=');

        if (!equals || equals == text || !equals[1])
            usage_error(args, "-D needs NAME=VALUE, not '%s'", text);
    }
    return defines;
}

TextList args_names(Arena *a, const Args *args, const char *flag)
{
    const TextList given = args_all(a, args, flag);
    TextList names = {0};

    for (int i = 0; i < given.count; i++) {
        char *rest = arena_format(a, "%s", given.items[i]);

        for (const char *name; (name = strsep(&rest, ","));) {
            if (!*name)
                usage_error(args, "%s needs names with commas between, not '%s'", flag,
                            given.items[i]);
            list_push(a, &names, name);
        }
    }
    return names;
}

static int read_classes(const Args *args)
{
    const int64_t count = args_integer(args, "--classes", 1, 0);

    if (count > MAX_CLASSES)
        usage_error(args, "--classes is at most %d", MAX_CLASSES);
    return (int)count;
}

/* A budget alone is for the GPU whose ordinal is its place in the list. */
static DeviceList read_devices(Arena *a, const Args *args)
{
    const char *text = args_text(args, "--devices");
    DeviceList devices = {0};

    for (const char *next = text; next; next = strchr(next, ',') ? strchr(next, ',') + 1 : NULL) {
        const char *item = arena_text(a, next, strcspn(next, ",")), *colon = strchr(item, ':');
        const size_t digits = strspn(item, "0123456789");

        if (colon ? colon != item + digits || digits < 1 || digits > ORDINAL_DIGITS : !item[digits])
            usage_error(args,
                        "--devices needs a GPU and a budget for each, as in 0:20G,1:20G, not '%s'",
                        text);
        if (devices.count == MAX_DEVICES)
            usage_error(args, "--devices takes at most %d", MAX_DEVICES);

        const Device device = {colon ? (int)strtol(item, NULL, 10) : devices.count,
                               args_size_of(args, "--devices", colon ? colon + 1 : item, 1)};
        list_push(a, &devices, device);
    }
    return devices;
}

static void read_placement(Arena *a, const Args *args, Options *o)
{
    const char *budget = args_text(args, "--expert-budget");

    o->tiered = budget;
    o->expert_budget = budget ? args_size_of(args, "--expert-budget", budget, 0) : 0;
    o->expert_profiles = args_all(a, args, "--expert-profile");
    o->devices = read_devices(a, args);
    if (o->expert_profiles.count && !o->tiered)
        usage_error(args, "--expert-profile needs --expert-budget");
    if (o->devices.count && o->target.kind != TARGET_CUDA)
        usage_error(args, "--devices needs --target cuda");
    if (o->devices.count > 1 && o->guard)
        usage_error(args, "--guard works on one device");
}

static int read_ranks(const Args *args)
{
    static const char *const others[] = {"--devices", "--expert-budget"};
    const int64_t count = args_integer(args, "--tensor-parallel", 1, 0);

    if (count > MAX_RANKS)
        usage_error(args, "--tensor-parallel is at most %d", MAX_RANKS);
    for (int i = 0; count && i < COUNT(others); i++)
        if (args_has(args, others[i]))
            usage_error(args, "--tensor-parallel keeps each rank on one GPU, so it excludes %s",
                        others[i]);
    return (int)count;
}

Options args_options(Arena *a, const Args *args)
{
    Options o = {
        .model = read_model(args),
        .name = read_name(a, args),
        .weights = args_text(args, "--weights"),
        .random_weights = args_has(args, "--random-weights"),
        .seed = (uint64_t)args_integer(args, "--seed", 0, 0),
        .config = args_text(args, "--config"),
        .defines = args_defines(a, args),
        .entries = args_names(a, args, "--entries"),
        .varied = args_names(a, args, "--vary"),
        .classes = read_classes(args),
        .bound = min64(args_integer(args, "--bound", 1, 0), MAX_ELEMENTS),
        .past_as_state = args_has(args, "--past-as-state"),
        .storage = read_storage(args),
        .quantize = read_quantization(args),
        .quantizes_inputs = quantizes_inputs(args),
        .cache_e4m3 = read_cache_type(args),
        .memory_limit = args_size(args, "--memory-limit", 0),
        .ranks = read_ranks(args),
        .tuning = args_text(args, "--tuning"),
        .dump_folder = args_text(args, "--dump"),
        .unfused = args_has(args, "--no-fusion"),
        .old_layout = args_has(args, "--old-layout"),
        .serial = args_has(args, "--no-branches"),
        .guard = args_has(args, "--guard"),
    };

    if (o.past_as_state && import_format(o.model) != IMPORT_ONNX)
        usage_error(args, "--past-as-state is for an ONNX model");
    if (o.weights && o.random_weights)
        usage_error(args, "give --weights or --random-weights, not both");
    if (!o.weights && !o.random_weights && (file_is_folder(o.model) || driver_is_gguf(o.model)))
        o.weights = o.model;
    o.target = read_target(a, args);
    o.target.tf32 = o.target.kind == TARGET_CUDA && read_tf32(args);
    o.target.fast_sums = args_has(args, "--fast-sums");
    read_placement(a, args, &o);
    return o;
}
