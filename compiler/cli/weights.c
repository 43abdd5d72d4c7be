/* ingot weights: prepares another checkpoint for a program that is already built. */
#include "cli/cli.h"

#include "driver/driver.h"

static int run(Arena *a, const Args *args)
{
    const char *path = args_required(args, "-o");
    const Options options = args_options(a, args);
    Compilation *c = driver_load(a, &options);

    if (path_has_suffix(path, ".safetensors"))
        usage_error(args, "prepared weights are no safetensors file; name it NAME.weights");
    driver_plan(c);
    driver_write_weights(c, path);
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
