/* The CPU target: its machines, its kernel families, and its answers to the passes.
 * A CPU program is built for one machine. */
#ifndef INGOT_TARGET_CPU_CPU_H
#define INGOT_TARGET_CPU_CPU_H

#include "target/target.h"

/* Best first, and ended by NULL. */
extern const Machine *const cpu_machines[];

/* The best one that runs where the compiler does. */
const Machine *cpu_native_machine(void);

/* The C compiler's flags for the kernels' file, optimisation included, with spaces between.
 * No other file may have them: the rest of a program has to run on any processor. */
const char *cpu_flags(const Machine *m);

/* What a processor needs to run those kernels, as __builtin_cpu_supports names it; ended by NULL.
 */
const char *const *cpu_features(const Machine *m);

/* Ended by NULL. */
extern const Family *const cpu_families[];

/* How many pixels beyond an output's window, along each axis, the inputs can lie whose rounding
 * errors reach it. 0 for every solution, of any target, but a convolution by Winograd's method. */
int cpu_error_reach(const Solution *s);

/* How many of a depthwise convolution's channels are a group of cpu_depthwise; or 0 if a row kernel
 * does better. With `turned`, that would have to gather the channels. */
int cpu_channels_abreast(const Machine *m, Shape x, Shape result, int64_t taps, bool turned);

/* See "What the passes ask" in target.h. A chunk has as many lanes as a panel has columns. */
int cpu_panel(const Machine *m);
bool cpu_takes_prologue(const Machine *m, const Product *p);
bool cpu_takes_attention(const Machine *m, const Attention *attention);

#endif
