/* The steps of plan_create, for the files of this folder. */
#ifndef INGOT_PLAN_STEPS_H
#define INGOT_PLAN_STEPS_H

#include "plan/plan.h"

typedef List(int) IdList;

/* Interns the kernels, picks their solutions and gives commands their workspaces. */
void plan_choose(Arena *a, Plan *plan, const PlanOptions *options);

/* A kernel that has Extent.usual. */
typedef struct {
    Kernel *kernel;
    SolutionList candidates;
} OpenChoice;

typedef List(OpenChoice) OpenChoiceList;

/* Picks these kernels' solutions again, now that every kernel has one. */
void plan_choose_alike(const Plan *plan, int machine, OpenChoiceList open);

/* Numbers the buffers and gives each an offset. Those of temporaries share nothing yet, and each
 * routine's have consecutive ids. */
void plan_lay_out(Arena *a, Plan *plan);

/* Once each device's arena is packed: joins the arenas into one region, and counts the bytes. */
void plan_account(Arena *a, Plan *plan);

/* Fails if a device's budget is passed, or `memory_limit` unless that is 0. */
void plan_check_limits(Arena *a, const Plan *plan, int64_t memory_limit);

/* Gives commands and buffers their devices, and adds the copies between them. `alone` is what the
 * program takes on one device. */
void plan_spread(Arena *a, Program *p, const Memory *alone);

/* Once commands are in order: gives some solutions their `lone_shared_bytes`. */
void plan_widen_slots(Arena *a, const Plan *plan);

uint64_t plan_fingerprint(const Plan *plan, const Plan *lax);

/* What a routine's commands touch and wait for. Commands are known by their index in the routine,
 * and buffers by their id. */
typedef struct {
    int command_count;
    IdList *uses;  /* of each command: its distinct arena buffers, as indices of `temporaries` */
    IdList *needs; /* of each command: the earlier ones that it has a hazard with, ascending */
    int buffer_count;
    int64_t *sizes; /* of each temporary, rounded up */
} Flow;

/* The routine's temporaries must have consecutive ids. */
Flow flow_create(Arena *a, const Routine *r);

/* For the commands in `order`, or as they stand if it is NULL: each temporary's lifetime, and the
 * bytes that are live during each command. */
Lifetime *flow_lifetimes(Arena *a, const Flow *f, const int *order);
int64_t *flow_live_bytes(Arena *a, const Flow *f, const Lifetime *lifetimes);
int64_t flow_peak(Arena *a, const Flow *f, const int *order);

/* The commands' indices in an order whose peak is no higher than that of their own. */
const int *order_commands(Arena *a, const Flow *f);

/* Commands [first, middle) run beside commands [middle, end). */
typedef struct {
    int first, middle, end;
    double saved_us;
} Fork;

typedef List(Fork) ForkList;

/* Disjoint forks, in order, that save time without raising the peak of live bytes. Lengthens
 * `lifetimes` so that the two sides of a fork share no bytes. */
ForkList forks_find(Arena *a, const Machine *m, const Routine *r, const Flow *f,
                    Lifetime *lifetimes);

/* Sets every command's `after`: a chain, but for the forks. */
void forks_link(Arena *a, Routine *r, ForkList forks);

#endif
