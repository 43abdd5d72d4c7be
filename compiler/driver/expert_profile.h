/* Reads what a program's --record-experts wrote:
 *
 *     {"format": 1, "uses": [[layer 0's count for each expert], ...]} */
#ifndef INGOT_DRIVER_EXPERT_PROFILE_H
#define INGOT_DRIVER_EXPERT_PROFILE_H

#include "target/program.h"

/* Adds the file's counts to the layers' `uses`. It must have been made for the same layers. */
void expert_profile_add(Arena *a, const char *path, ExpertLayerList layers);

#endif
