// What the kernels call, in CUDA. opencl.h has the same names. Nothing is included, so NVRTC alone compiles it.
typedef unsigned int uint;
typedef unsigned short ushort;
typedef unsigned char uchar;
#define int64_t long long
#define uint64_t unsigned long long
#define helper static __device__ __forceinline__

#define block_barrier() __syncthreads()
#define choose(test, yes, no) ((test) ? (yes) : (no))
#define float_of(bits) __uint_as_float(bits)
#define bits_of(value) __float_as_uint(value)
// Never merged into a multiply-add, so equal products cancel.
#define difference(a, b) __fsub_rn(a, b)

// Aligned accesses of 1, 2 or 4 words.
helper void load_global1(uint* to, const void* at) { to[0] = *(const uint*)at; }
helper void load_global2(uint* to, const void* at) {
  uint2 words = *(const uint2*)at;
  to[0] = words.x, to[1] = words.y;
}
helper void load_global4(uint* to, const void* at) {
  uint4 words = *(const uint4*)at;
  to[0] = words.x, to[1] = words.y, to[2] = words.z, to[3] = words.w;
}
#define store_global1(at, a) (*(uint*)(at) = (a))
#define store_global2(at, a, b) (*(uint2*)(at) = make_uint2(a, b))
#define store_global4(at, a, b, c, d) (*(uint4*)(at) = make_uint4(a, b, c, d))
#define load_shared1 load_global1
#define load_shared2 load_global2
#define load_shared4 load_global4
#define store_shared1 store_global1
#define store_shared2 store_global2
#define store_shared4 store_global4

helper float power_of_two(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

helper float from_float16(uint bits) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"((ushort)bits));
  return y;
}

helper uint to_float16(float x) {
  ushort y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return y;
}

helper uint pack_float16(float low, float high) { return to_float16(low) | to_float16(high) << 16; }

#if __CUDA_ARCH__ < 800
helper uint to_bfloat16(float x) {
  return x != x ? 0x7fc0u : (bits_of(x) + 0x7fffu + (bits_of(x) >> 16 & 1)) >> 16;
}

helper uint pack_bfloat16(float low, float high) { return to_bfloat16(low) | to_bfloat16(high) << 16; }
#else
helper uint pack_bfloat16(float low, float high) {
  uint y;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(high), "f"(low));
  return y;
}

// Tensor cores. All 32 threads of a warp make each of these calls together.
#define swap_in_warp(value, distance) __shfl_xor_sync(0xffffffffu, value, distance)

helper void load_fragments(uint* to, const uint* row) {
  uint at = (uint)__cvta_generic_to_shared(row);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(at) : "memory");
}

helper void load_fragments_transposed(uint* to, const uint* row) {
  uint at = (uint)__cvta_generic_to_shared(row);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(at) : "memory");
}

helper void multiply_fragments(float* upper, float* lower, const uint* a, const uint* b) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
#endif
