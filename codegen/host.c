/* Gathers a program's host files, and prints its Makefile. */
#include "codegen/host_print.h"

#include "base/embedded.h"
#include "base/file.h"
#include "target/cpu.h"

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

/* Whether a program for `target` needs this embedded file of the runtime. */
static bool is_runtime_for(const char *path, TargetKind target)
{
    if (text_starts_with(path, "runtime/gpu") || text_starts_with(path, "runtime/cuda"))
        return target == TARGET_CUDA;
    if (text_starts_with(path, "runtime/cpu") || text_starts_with(path, "runtime/pool"))
        return target == TARGET_CPU;
    return text_starts_with(path, "runtime/");
}

static bool is_template_for(const char *path, TargetKind target)
{
    if (!text_starts_with(path, "codegen/kernels/"))
        return false;
    return target == TARGET_CUDA ? !text_starts_with(path_name(path), "cpu_")
                                 : !path_has_suffix(path, ".cuh");
}

TextList host_runtime_objects(Arena *a, TargetKind target)
{
    TextList objects = {0};

    for (const Embedded *e = embedded_files; e->path; e++)
        if (is_runtime_for(e->path, target) && path_has_suffix(e->path, ".c"))
            list_push(a, &objects, arena_format(a, "objects/%s.o", path_stem(a, e->path)));
    return objects;
}

static void emit_modules(Writer *w, TargetKind target, bool of_runner)
{
    const TextList objects = host_runtime_objects(w->arena, target);

    emit(w, "%s :=", of_runner ? "RUNNER" : "RUNTIME");
    for (int i = 0; i < objects.count; i++) {
        const char *module = path_stem(w->arena, objects.items[i]);

        if (text_starts_with(module, "runner") == of_runner)
            emit(w, " %s", module);
    }
    emit_blank(w);
}

static void emit_makefile(Writer *w, const Plan *plan, const char *name)
{
    const Target *t = &plan->program->target;

    emit_line(w, "# Written by Ingot. Rebuilds this folder's libraries and executable without it.");
    emit_blank(w);
    emit_line(w, "NAME := %s", name);
    emit_modules(w, t->kind, false);
    emit_modules(w, t->kind, true);
    emit_line(w, "CPU_FLAGS := %s", t->kind == TARGET_CPU ? cpu_flags(t->machines[0]) : "");
    emit_blank(w);
    host_emit_template(w, "codegen/host.mk", name);
    emit_blank(w);
    for (int k = 0; t->kind == TARGET_CUDA && k < plan->kernels.count; k++)
        for (int m = 0; plan->kernels.items[k]->kind != KERNEL_COPY && m < t->machine_count; m++)
            emit_line(w, "$(eval $(call image,%s,%d,%s,%d))", plan->kernels.items[k]->name, k,
                      t->machines[m]->name, m);
}

static void emit_source(Writer *w, const Plan *plan, const char *name)
{
    emit_line(w, "/* Written by Ingot: the plan of %s as tables, and its API. */", name);
    emit_line(w, "#include \"%s.h\"", name);
    emit_blank(w);
    emit_line(w, "#include \"%s/runtime/program.h\"", host_parts(w->arena, name));
    emit_blank(w);
    host_emit_tables(w, plan, name);
    emit_blank(w);
    host_emit_functions(w, plan, name);
}

static void emit_package(Writer *w, const Plan *plan, const char *name)
{
    (void)plan;
    host_emit_template(w, "codegen/host.pc.in", name);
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
    HostFileList files = {0};

    for (const Embedded *e = embedded_files; e->path; e++) {
        const char *folder = is_runtime_for(e->path, target)    ? "runtime"
                             : is_template_for(e->path, target) ? "kernels"
                                                                : NULL;

        if (folder)
            list_push(a, &files,
                      (HostFile){arena_format(a, "%s/%s/%s", host_parts(a, name), folder,
                                              path_name(e->path)),
                                 e->text});
    }
    list_push(a, &files, printed(a, arena_format(a, "%s.h", name), plan, name, host_emit_header));
    list_push(a, &files, printed(a, arena_format(a, "%s.c", name), plan, name, emit_source));
    list_push(a, &files, printed(a, arena_format(a, "%s.pc", name), plan, name, emit_package));
    list_push(a, &files, printed(a, "Makefile", plan, name, emit_makefile));
    return files;
}
