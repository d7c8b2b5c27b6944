/* What the kernels need of the processor and of OpenMP, with fallbacks for a build without it. */
#ifndef CGD_PLATFORM_H
#define CGD_PLATFORM_H

#include <pthread.h>
#include <sched.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#define PRIMITIVE static inline __attribute__((always_inline, unused))

PRIMITIVE void prefetch(const void *p) { __builtin_prefetch(p, 0, 3); }
PRIMITIVE void prefetch_to_l2(const void *p) { __builtin_prefetch(p, 0, 2); }
PRIMITIVE uint64_t multiply_high(uint64_t a, uint64_t b) { return ((__uint128_t)a * b) >> 64; }

#ifdef _OPENMP
#include <omp.h>
#define HAS_OPENMP 1
static inline int get_team_size(void) { return omp_get_num_threads(); }
static inline int get_thread_limit(void) {
    int requested = omp_get_max_threads(), core_count = omp_get_num_procs();
    if (requested > omp_get_thread_limit()) requested = omp_get_thread_limit();
    return requested < core_count ? requested : core_count;
}
/* libgomp's pool does not survive a fork, so it is released first. LLVM's runtime handles forks. */
static inline void release_thread_pool(void) {
#ifndef KMP_VERSION_MAJOR
    omp_pause_resource_all(omp_pause_soft);
#endif
}
static inline void register_fork_handler(void) { pthread_atfork(release_thread_pool, NULL, NULL); }
#else
#define HAS_OPENMP 0
static inline int get_team_size(void) { return 1; }
static inline int get_thread_limit(void) { return 1; }
static inline void register_fork_handler(void) {}
#endif

#ifdef __x86_64__
#define HAS(feature) __builtin_cpu_supports(feature)
static inline int has_avx2(void) { return HAS("avx2") && HAS("fma") && HAS("bmi") && HAS("bmi2"); }
static inline int has_avx512(void) {
    return has_avx2() && HAS("avx512f") && HAS("avx512dq") && HAS("avx512bw") && HAS("avx512vl");
}
static inline void pause_cpu(void) { __builtin_ia32_pause(); }
static inline uint64_t get_float_mode(void) { return __builtin_ia32_stmxcsr(); }
static inline void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#define FLUSH_DENORMALS 0x8040
#else
static inline int has_avx2(void) { return 0; }
static inline int has_avx512(void) { return 0; }
static inline void pause_cpu(void) { __asm__ volatile("yield"); }
static inline uint64_t get_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#define FLUSH_DENORMALS (1 << 24)
#endif

/* Publishes this thread's writes, and returns the previous count. */
static inline int64_t atomic_add(int64_t *counter, int64_t amount) {
    return __atomic_fetch_add(counter, amount, __ATOMIC_ACQ_REL);
}
static inline int64_t atomic_increment(int64_t *counter) { return atomic_add(counter, 1); }

static inline double get_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

/* Spins briefly, then yields, in case the awaited thread needs this core. Returns the seconds
   spent yielding. */
static inline double wait_for_count(const int64_t *counter, int64_t count) {
    for (int spins = 0; spins < 200; spins++, pause_cpu())
        if (__atomic_load_n(counter, __ATOMIC_ACQUIRE) >= count) return 0;
    double start = get_time();
    while (__atomic_load_n(counter, __ATOMIC_ACQUIRE) < count) sched_yield();
    return get_time() - start;
}

#endif
