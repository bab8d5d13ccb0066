/* What this machine is, in the words of ragtune/runtime/target.py. */
#pragma once

#include <stdbool.h>

#define CPU_NAME_BYTES 128

/* The flag is named as in /proc/cpuinfo. The CPU itself is asked, since that file is the host's under an emulator. */
bool cpu_has(const char *flag);

/* A target's `model`. An ARM core is named by its numbers, as one that arm.py does not know. */
void cpu_name(char name[CPU_NAME_BYTES]);

/* The CPUs that this process may use: its affinity, capped by the quota of its container or its service. */
int usable_cpus(void);
