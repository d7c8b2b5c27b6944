/* Vector primitives for GCC and Clang. Algorithms belong in the Cython files.
 * The compiler's flags set the width, and BUILD_FLOAT32 sets the precision. */
#ifndef CGD_SIMD_H
#define CGD_SIMD_H

#include "platform.h"
#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

/* Kernels pass block sizes as constants to `cdef inline` functions, which must then be inlined. */
#undef CYTHON_INLINE
#define CYTHON_INLINE inline __attribute__((always_inline))

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#if BUILD_FLOAT32
typedef float real;
typedef int32_t real_bits;
#define WIDTH (VECTOR_BYTES / 4)
#define MANTISSA_BITS 23
#define EXPONENT_BIAS 127
#define BY_PRECISION(for_float32, for_float64) for_float32
#else
typedef double real;
typedef int64_t real_bits;
#define WIDTH (VECTOR_BYTES / 8)
#define MANTISSA_BITS 52
#define EXPONENT_BIAS 1023
#define BY_PRECISION(for_float32, for_float64) for_float64
#endif

typedef real vec __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real))));
typedef real_bits vec_bits __attribute__((vector_size(VECTOR_BYTES)));
typedef float vec_float32 __attribute__((vector_size(WIDTH * 4), aligned(4)));

#if WIDTH == 2
#define LANE_INDICES ((vec_bits){0, 1})
#elif WIDTH == 4
#define LANE_INDICES ((vec_bits){0, 1, 2, 3})
#elif WIDTH == 8
#define LANE_INDICES ((vec_bits){0, 1, 2, 3, 4, 5, 6, 7})
#else
#define LANE_INDICES ((vec_bits){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#endif

/* Splits a and b into runs of `run` lanes, and alternates their even runs, or their odd ones. */
PRIMITIVE vec interleave(vec a, vec b, int run, int odd) {
#ifdef __clang__
    vec v;
#pragma unroll
    for (int i = 0; i < WIDTH; i++) v[i] = (i & run ? b : a)[(i & ~run) + odd * run];
    return v;
#else
    return __builtin_shuffle(a, b, (LANE_INDICES & ~run) + odd * run + (((LANE_INDICES & run) != 0) & WIDTH));
#endif
}

PRIMITIVE vec load(const real *p) { return *(const vec *)p; }
PRIMITIVE void store(real *p, vec v) { *(vec *)p = v; }
PRIMITIVE vec splat(real x) { return x - (vec){0}; }
PRIMITIVE real get_lane(vec v, int i) { return v[i]; }

PRIMITIVE vec load_float32(const float *p) {
#if VECTOR_BYTES == 64 && !BUILD_FLOAT32
    return _mm512_cvtps_pd(_mm256_loadu_ps(p));
#elif VECTOR_BYTES == 32 && !BUILD_FLOAT32
    return _mm256_cvtps_pd(_mm_loadu_ps(p));
#else
    return __builtin_convertvector(*(const vec_float32 *)p, vec);
#endif
}

/* The `_first` primitives touch only the first n elements, 0 <= n <= WIDTH; the rest read as zero. */
#if VECTOR_BYTES == 64
#define FIRST(n) ((1u << (n)) - 1)
PRIMITIVE vec load_first(const real *p, int n) {
    return BY_PRECISION(_mm512_maskz_loadu_ps, _mm512_maskz_loadu_pd)(FIRST(n), p);
}
PRIMITIVE void store_first(real *p, vec v, int n) {
    BY_PRECISION(_mm512_mask_storeu_ps, _mm512_mask_storeu_pd)(p, FIRST(n), v);
}
PRIMITIVE vec load_first_float32(const float *p, int n) {
    return BY_PRECISION(load_first(p, n), _mm512_cvtps_pd(_mm256_maskz_loadu_ps(FIRST(n), p)));
}
#elif VECTOR_BYTES == 32
#define FIRST(n) ((__m256i)(LANE_INDICES < (real_bits)(n)))
PRIMITIVE vec load_first(const real *p, int n) {
    return BY_PRECISION(_mm256_maskload_ps, _mm256_maskload_pd)(p, FIRST(n));
}
PRIMITIVE void store_first(real *p, vec v, int n) {
    BY_PRECISION(_mm256_maskstore_ps, _mm256_maskstore_pd)(p, FIRST(n), v);
}
PRIMITIVE vec load_first_float32(const float *p, int n) {
    return BY_PRECISION(load_first(p, n), _mm256_cvtps_pd(_mm_maskload_ps(
        p, _mm_cmpgt_epi32(_mm_set1_epi32(n), _mm_setr_epi32(0, 1, 2, 3)))));
}
#else
#define GATHER_FIRST(p, n) \
    vec v = {0}; \
    for (int i = 0; i < WIDTH; i++) if (i < n) v[i] = p[i]; \
    return v
PRIMITIVE vec load_first(const real *p, int n) { GATHER_FIRST(p, n); }
PRIMITIVE vec load_first_float32(const float *p, int n) { GATHER_FIRST(p, n); }
PRIMITIVE void store_first(real *p, vec v, int n) {
    for (int i = 0; i < WIDTH; i++) if (i < n) p[i] = v[i];
}
#endif

PRIMITIVE real horizontal_sum(vec v) {
#if VECTOR_BYTES == 64
    return BY_PRECISION(_mm512_reduce_add_ps, _mm512_reduce_add_pd)(v);
#else
    v += interleave(v, v, 1, 1);
    if (WIDTH > 2) v += interleave(v, v, 2, 1);
    if (WIDTH > 4) v += interleave(v, v, 4, 1);
    return v[0];
#endif
}

/* a > b ? if_true : if_false, element by element. */
PRIMITIVE vec select_if_greater(vec a, vec b, vec if_true, vec if_false) {
    vec_bits mask = (vec_bits)(a > b);
    return (vec)((mask & (vec_bits)if_true) | (~mask & (vec_bits)if_false));
}

#if VECTOR_BYTES == 64
#define NATIVE(name) BY_PRECISION(_mm512_##name##_ps, _mm512_##name##_pd)
#elif VECTOR_BYTES == 32
#define NATIVE(name) BY_PRECISION(_mm256_##name##_ps, _mm256_##name##_pd)
#elif defined(__x86_64__)
#define NATIVE(name) BY_PRECISION(_mm_##name##_ps, _mm_##name##_pd)
#elif defined(__aarch64__)
#define NATIVE(name) BY_PRECISION(v##name##q_f32, v##name##q_f64)
#else
#error "cgd's kernels need x86-64 or 64-bit Arm"
#endif
/* Both propagate a NaN in b. */
PRIMITIVE vec vector_max(vec a, vec b) { return NATIVE(max)(a, b); }
PRIMITIVE vec vector_min(vec a, vec b) { return NATIVE(min)(a, b); }
PRIMITIVE vec square_root(vec v) { return NATIVE(sqrt)(v); }

/* 2^n, given n + 1.5 * 2^MANTISSA_BITS, whose low bits hold the integer n. */
PRIMITIVE vec power_of_two(vec biased) {
    vec_bits exponent = ((vec_bits)biased + EXPONENT_BIAS) & (2 * EXPONENT_BIAS + 1);
    return (vec)(exponent << MANTISSA_BITS);
}

/* For a positive normal x = m 2^e with 1 <= m < 2: m, and e. */
PRIMITIVE vec get_mantissa(vec x) {
    return (vec)(((vec_bits)x & (((real_bits)1 << MANTISSA_BITS) - 1)) | (vec_bits)splat(1));
}
PRIMITIVE vec get_exponent(vec x) {
    vec bias = splat((real_bits)1 << MANTISSA_BITS);
    return (vec)(((vec_bits)x >> MANTISSA_BITS) | (vec_bits)bias) - (bias + splat(EXPONENT_BIAS));
}

/* Stops the compiler from fusing the product that made v into a later sum. */
PRIMITIVE vec prevent_fusion(vec v) {
#ifdef __aarch64__
    __asm__("" : "+w"(v));
#else
    __asm__("" : "+v"(v));
#endif
    return v;
}

/* A load that is made once. The compiler would otherwise repeat it for each use. */
PRIMITIVE vec load_once(const real *p) { return prevent_fusion(load(p)); }

/* a * b - product exactly, where product is the rounded a * b. */
PRIMITIVE vec product_error(vec a, vec b, vec product) {
#if defined(__FMA__) && VECTOR_BYTES > 16
    return NATIVE(fmsub)(a, b, product);
#elif defined(__aarch64__)
    return NATIVE(fma)(-product, a, b);
#else
    vec splitter = splat(BY_PRECISION(4097.0f, 134217729.0));
    vec a_scaled = prevent_fusion(a * splitter), b_scaled = prevent_fusion(b * splitter);
    vec a_high = a_scaled - (a_scaled - a), b_high = b_scaled - (b_scaled - b);
    vec a_low = a - a_high, b_low = b - b_high;
    return ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low;
#endif
}

#endif
