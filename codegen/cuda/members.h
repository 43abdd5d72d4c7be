/* What the emitters of CUDA kernels' structures share. docs/kernels.md lists the members. */
#ifndef INGOT_CODEGEN_CUDA_MEMBERS_H
#define INGOT_CODEGEN_CUDA_MEMBERS_H

#include "base/writer.h"
#include "target/target.h"

void emit_size(Writer *w, const char *name, int64_t value);
void emit_flag(Writer *w, const char *name, bool value);
void emit_types(Writer *w, DType element);
void emit_output(Writer *w, const Kernel *k, int arg);
void emit_operand(Writer *w, const Kernel *k, const char *name, const Operand *x, DType element);

/* A member that returns `x`, or `otherwise` if there is none. */
void emit_scalar(Writer *w, const Kernel *k, const char *signature, const Expr *x,
                 const char *otherwise);

/* A kernel's translation unit, with marks before the integers that its launch could give it. It
 * takes so many numbers, which are its members n0, n1 and so on. */
void cuda_emit_marked(Writer *w, const Kernel *k, const Solution *s, int numbers);

void cuda_emit_attention(Writer *w, const Kernel *k, const Solution *s);
void cuda_emit_loop(Writer *w, const Kernel *k, const Solution *s);

/* windows.c */
void cuda_emit_image(Writer *w, const Kernel *k);

#endif
