// What the kernels call, in OpenCL C 1.2 with no extension.
#define block_barrier() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define choose(test, yes, no) ((test) ? (yes) : (no))
#define float_of(bits) as_float((uint)(bits))
#define bits_of(value) as_uint(value)

#define load_global1(to, at) (*(to) = *(__global const uint*)(at))
#define load_global2(to, at) vstore2(*(__global const uint2*)(at), 0, to)
#define load_global4(to, at) vstore4(*(__global const uint4*)(at), 0, to)
#define store_global1(at, a) (*(__global uint*)(at) = (a))
#define store_global2(at, a, b) (*(__global uint2*)(at) = (uint2)(a, b))
#define store_global4(at, a, b, c, d) (*(__global uint4*)(at) = (uint4)(a, b, c, d))
#define load_shared1(to, at) (*(to) = *(at))
#define load_shared2(to, at) vstore2(vload2(0, at), 0, to)
#define load_shared4(to, at) vstore4(vload4(0, at), 0, to)
#define store_shared1(at, a) (*(at) = (a))
#define store_shared2(at, a, b) vstore2((uint2)(a, b), 0, at)
#define store_shared4(at, a, b, c, d) vstore4((uint4)(a, b, c, d), 0, at)

#define power_of_two exp2
#define expf exp
#define logf log
#define sqrtf sqrt
#define erff erf
#define fabsf fabs
#define fmaxf fmax
#define sinf sin
#define cosf cos
#define floorf floor
#define powf pow

// OpenCL's division may be 2.5 units in the last place off. One correction makes a whole quotient whole.
float quotient(float a, float b) {
  float rough = a / b, corrected = rough + fma(-rough, b, a) / b;
  return isfinite(corrected) ? corrected : rough;
}

// PoCL's stops just short of 1, and `x * (1 + tanh(x))` must be 0 far to the left.
float tanhf(float x) { return fabs(x) > 9.0f ? copysign(1.0f, x) : tanh(x); }

// A product is merged with the addition of 0 and not with the subtraction, so equal products cancel.
float difference(float a, float b) { return (a + 0.0f) - (b + 0.0f); }

float from_float16(uint bits) {
  ushort stored = bits;
  return vload_half(0, (const half*)&stored);
}

uint pack_float16(float low, float high) {
  uint both;
  vstore_half2_rte((float2)(low, high), 0, (half*)&both);
  return both;
}

uint to_bfloat16(float x) { return x != x ? 0x7fc0u : (bits_of(x) + 0x7fffu + (bits_of(x) >> 16 & 1)) >> 16; }

uint pack_bfloat16(float low, float high) { return to_bfloat16(low) | to_bfloat16(high) << 16; }
