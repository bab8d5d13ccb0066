#include "cpu.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* How many numbers, of at most two, start the file. */
static int read_numbers(const char *folder, const char *name, long long numbers[2]) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path) return 0;
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    int count = fscanf(file, "%lli %lli", &numbers[0], &numbers[1]);
    fclose(file);
    return count < 0 ? 0 : count;
}

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
/* The registers that the system must save for the instructions to be usable. */
enum { YMM = 0x06, ZMM = 0xe6 };

static const struct {
    const char *name;
    unsigned leaf, subleaf, word, bit, state;
} FLAGS[] = {
    {"fma", 1, 0, ECX, 12, YMM},         {"f16c", 1, 0, ECX, 29, YMM},     {"avx2", 7, 0, EBX, 5, YMM},
    {"bmi2", 7, 0, EBX, 8, 0},           {"avx512f", 7, 0, EBX, 16, ZMM},  {"avx512dq", 7, 0, EBX, 17, ZMM},
    {"avx512cd", 7, 0, EBX, 28, ZMM},    {"avx512bw", 7, 0, EBX, 30, ZMM}, {"avx512vl", 7, 0, EBX, 31, ZMM},
    {"avx512_vnni", 7, 0, ECX, 11, ZMM}, {"avx_vnni", 7, 1, EAX, 4, YMM},  {"avx512_bf16", 7, 1, EAX, 5, ZMM},
};

static unsigned cpuid(unsigned leaf, unsigned subleaf, int word) {
    unsigned words[4] = {0};
    __get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX]);
    return words[word];
}

static unsigned saved_state(void) {
    unsigned low = 0, high = 0;
    if (cpuid(1, 0, ECX) & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

bool cpu_has(const char *flag) {
    for (size_t at = 0; at < COUNT(FLAGS); at++) {
        if (strcmp(FLAGS[at].name, flag)) continue;
        bool listed = cpuid(FLAGS[at].leaf, FLAGS[at].subleaf, FLAGS[at].word) >> FLAGS[at].bit & 1;
        return listed && (saved_state() & FLAGS[at].state) == FLAGS[at].state;
    }
    return false;
}

static void remove_all(char *text, const char *part) {
    for (char *found; (found = strcasestr(text, part));)
        memmove(found, found + strlen(part), strlen(found + strlen(part)) + 1);
}

void cpu_name(char name[CPU_NAME_BYTES]) {
    unsigned words[13] = {0};
    for (int at = 0; at < 12; at++) words[at] = cpuid(0x80000002 + at / 4, 0, at % 4);
    char *brand = (char *)words, *rest;
    brand[strcspn(brand, "@")] = 0;
    remove_all(brand, "(r)");
    remove_all(brand, "(tm)");
    int length = 0;
    for (char *word = strtok_r(brand, " ", &rest); word; word = strtok_r(NULL, " ", &rest))
        if (strcasecmp(word, "cpu") && strcasecmp(word, "processor")) length += sprintf(name + length, "%s ", word);
    unsigned version = cpuid(1, 0, EAX), family = version >> 8 & 0xf, model = version >> 4 & 0xf;
    if (family == 0xf) family += version >> 20 & 0xff;
    if (family >= 6) model |= version >> 12 & 0xf0;
    sprintf(name + length, "f%u m%u", family, model);
}

#else
#include <sys/auxv.h>

/* In the order of arm.FEATURES. */
static const struct {
    const char *name;
    unsigned long word, bit;
} FLAGS[] = {{"asimddp", AT_HWCAP, 20}, {"i8mm", AT_HWCAP2, 13}, {"bf16", AT_HWCAP2, 14}};

bool cpu_has(const char *flag) {
    for (size_t at = 0; at < COUNT(FLAGS); at++)
        if (!strcmp(FLAGS[at].name, flag)) return getauxval(FLAGS[at].word) >> FLAGS[at].bit & 1;
    return false;
}

/* Of the fastest core that this process may use. Where the kernel does not say, little cores usually come first. */
static long long main_id_register(void) {
    cpu_set_t allowed;
    long long fastest = 0, id[2] = {0};
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return 0;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed)) continue;
        char folder[64];
        long long capacity[2] = {0};
        sprintf(folder, "/sys/devices/system/cpu/cpu%d", cpu);
        read_numbers(folder, "cpu_capacity", capacity);
        if (capacity[0] >= fastest && read_numbers(folder, "regs/identification/midr_el1", id)) fastest = capacity[0];
    }
    return id[0];
}

void cpu_name(char name[CPU_NAME_BYTES]) {
    long long id = main_id_register();
    int length = sprintf(name, "aarch64 0x%02llx 0x%03llx", id >> 24 & 0xff, id >> 4 & 0xfff);
    for (size_t at = 0; at < COUNT(FLAGS); at++)
        if (cpu_has(FLAGS[at].name)) length += sprintf(name + length, " %s", FLAGS[at].name);
}
#endif

/* The quotas of a control group, in version 2 or 1, and of those above it. */
static int within_quotas(int cpus, const char *mount, const char *group) {
    char folder[PATH_MAX];
    if (snprintf(folder, sizeof folder, "%s%s", mount, group) >= (int)sizeof folder) return cpus;
    for (; strlen(folder) >= strlen(mount); *strrchr(folder, '/') = 0) {
        long long quota[2] = {0}, period[2] = {0};
        if (read_numbers(folder, "cpu.max", quota) == 2)
            period[0] = quota[1];
        else if (read_numbers(folder, "cpu.cfs_quota_us", quota))
            read_numbers(folder, "cpu.cfs_period_us", period);
        if (quota[0] > 0 && period[0] > 0 && (quota[0] - 1) / period[0] < cpus) cpus = (quota[0] - 1) / period[0] + 1;
    }
    return cpus;
}

int usable_cpus(void) {
    cpu_set_t allowed;
    long found = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
    int cpus = found < 1 ? 1 : found;
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (!groups) return cpus;
    for (char line[PATH_MAX]; fgets(line, sizeof line, groups);) {
        char *group = line, *controllers;
        strsep(&group, ":");
        controllers = strsep(&group, ":");
        if (!group) continue;
        group[strcspn(group, "\n")] = 0;
        if (!*controllers) cpus = within_quotas(cpus, "/sys/fs/cgroup", group);
        for (char *controller; (controller = strsep(&controllers, ","));)
            if (!strcmp(controller, "cpu")) cpus = within_quotas(cpus, "/sys/fs/cgroup/cpu", group);
    }
    fclose(groups);
    return cpus;
}
