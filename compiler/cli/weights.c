/* ingot weights: prepares another checkpoint for a program that is already built. */
#include "cli/cli.h"

#include "driver/driver.h"
#include "weights/weights.h"

/* In the folder of a program with the old layout, the file is for that program, whether or not
 * the flags say so: earlier versions built no other kind, and had no flag for it. */
static Compilation *for_folder(Arena *a, Compilation *c, Options options, const char *folder)
{
    const char *program = path_join(a, folder, options.name);
    const char *own = arena_format(a, "%s.weights", program);

    if (!file_exists(program) || !file_exists(own) || weights_suit(c->plan, own))
        return c;
    options.old_layout = true;

    Compilation *old = driver_load(a, &options);
    driver_plan(old);
    return weights_suit(old->plan, own) ? old : c;
}

static int run(Arena *a, const Args *args)
{
    const char *path = args_required(args, "-o");
    const Options options = args_options(a, args);
    Compilation *c = driver_load(a, &options);

    if (path_has_suffix(path, ".safetensors"))
        usage_error(args, "prepared weights are no safetensors file; name it NAME.weights");
    driver_plan(c);
    driver_write_weights(for_folder(a, c, options, path_folder(a, path)), path);
    return 0;
}

static const Flag flags[] = {
    {"-o", "FILE", "the weights file to write"},
    {0},
};

const Subcommand weights_subcommand = {
    .name = "weights",
    .operand = "MODEL",
    .summary = "prepare other weights for a program built with the same flags",
    .examples =
        "ingot build model.ingot --weights checkpoint/ --dtype f16 -o build\n"
        "ingot weights model.ingot --weights finetuned/ --dtype f16 -o build/model.weights\n",
    .flags = flags,
    .compiles = true,
    .run = run,
};
