/* Gathers a program's host files, and prints its Makefile. */
#include "codegen/host/parts.h"

#include "base/system/file.h"
#include "target/cpu/cpu.h"

const char *host_parts(Arena *a, const char *name)
{
    return arena_format(a, "%s.parts", name);
}

const char *host_image_path(Arena *a, const Kernel *k, const Machine *m, const char *extension)
{
    return arena_format(a, "images/%s.%s.%s", k->name, m->name, extension);
}

const char *host_cpu_table(Arena *a, const char *name)
{
    return arena_format(a, "ingot_kernels_of_%s", name);
}

static const char *const target_folders[] = {[TARGET_CUDA] = "cuda", [TARGET_CPU] = "cpu"};

EmbeddedList host_templates(Arena *a, TargetKind target)
{
    EmbeddedList files = {0};

    embedded_list(a, &files, "codegen/kernels/common", true);
    embedded_list(a, &files, path_join(a, "codegen/kernels", target_folders[target]), true);
    return files;
}

/* The files of the library, or those that the executable adds to it. */
static EmbeddedList runtime_part(Arena *a, TargetKind target, bool of_runner)
{
    EmbeddedList files = {0};

    if (!of_runner)
        embedded_list(a, &files, "runtime", false);
    embedded_list(a, &files, path_join(a, "runtime", of_runner ? "runner" : target_folders[target]),
                  true);
    return files;
}

EmbeddedList host_runtime(Arena *a, TargetKind target)
{
    EmbeddedList files = runtime_part(a, target, false);
    const EmbeddedList runner = runtime_part(a, target, true);

    for (int i = 0; i < runner.count; i++)
        list_push(a, &files, runner.items[i]);
    return files;
}

TextList host_objects(Arena *a, EmbeddedList sources)
{
    TextList objects = {0};

    for (int i = 0; i < sources.count; i++) {
        const char *path = sources.items[i]->path;

        if (path_has_suffix(path, ".c"))
            list_push(a, &objects,
                      arena_format(a, "objects/%s/%s.o", path_folder(a, path), path_stem(a, path)));
    }
    return objects;
}

static void emit_objects(Writer *w, TargetKind target, bool of_runner)
{
    const TextList objects = host_objects(w->arena, runtime_part(w->arena, target, of_runner));

    emit(w, "%s :=", of_runner ? "RUNNER" : "RUNTIME");
    for (int i = 0; i < objects.count; i++)
        emit(w, " %s", objects.items[i]);
    emit_blank(w);
}

static void emit_makefile(Writer *w, const Plan *plan, const char *name)
{
    const Target *t = &plan->program->target;

    emit_line(w, "# Written by Ingot. Rebuilds this folder's libraries and executable without it.");
    emit_blank(w);
    emit_line(w, "NAME := %s", name);
    emit_objects(w, t->kind, false);
    emit_objects(w, t->kind, true);
    emit_line(w, "CPU_FLAGS := %s", t->kind == TARGET_CPU ? cpu_flags(t->machines[0]) : "");
    emit_blank(w);
    host_emit_template(w, "codegen/host/host.mk", name);
    emit_blank(w);
    for (int k = 0; t->kind == TARGET_CUDA && k < plan->compiled.count; k++)
        for (int m = 0; m < t->machine_count; m++)
            if (kernel_code_owner(plan->compiled.items[k], m)->id == k)
                emit_line(w, "$(eval $(call image,%s,%d,%s,%d))", plan->compiled.items[k]->name, k,
                          t->machines[m]->name, m);
}

static void emit_source(Writer *w, const Plan *plan, const char *name)
{
    emit_line(w, "/* Written by Ingot: the plan of %s as tables, and its API. */", name);
    emit_line(w, "#include \"%s.h\"", name);
    emit_blank(w);
    emit_line(w, "#include \"%s/runtime/program.h\"", host_parts(w->arena, name));
    if (plan->program->graph->dims.count)
        emit_line(w, "#include \"%s/runtime/size_math.h\"", host_parts(w->arena, name));
    emit_blank(w);
    host_emit_tables(w, plan, name);
    emit_blank(w);
    host_emit_functions(w, plan, name);
}

static void emit_package(Writer *w, const Plan *plan, const char *name)
{
    (void)plan;
    host_emit_template(w, "codegen/host/host.pc.in", name);
}

static HostFile printed(Arena *a, const char *path, const Plan *plan, const char *name,
                        void (*print)(Writer *w, const Plan *plan, const char *name))
{
    Writer w = {.arena = a};

    print(&w, plan, name);
    return (HostFile){path, writer_text(&w)};
}

HostFileList host_files(Arena *a, const Plan *plan, const char *name)
{
    const TargetKind target = plan->program->target.kind;
    const EmbeddedList runtime = host_runtime(a, target), templates = host_templates(a, target);
    const char *parts = host_parts(a, name);
    HostFileList files = {0};

    for (int i = 0; i < runtime.count; i++)
        list_push(a, &files,
                  (HostFile){path_join(a, parts, runtime.items[i]->path), runtime.items[i]->text});
    for (int i = 0; i < templates.count; i++)
        list_push(
            a, &files,
            (HostFile){arena_format(a, "%s/kernels/%s", parts, path_name(templates.items[i]->path)),
                       templates.items[i]->text});
    list_push(a, &files, printed(a, arena_format(a, "%s.h", name), plan, name, host_emit_header));
    list_push(a, &files, printed(a, arena_format(a, "%s.c", name), plan, name, emit_source));
    list_push(a, &files, printed(a, arena_format(a, "%s.pc", name), plan, name, emit_package));
    list_push(a, &files, printed(a, "Makefile", plan, name, emit_makefile));
    return files;
}
