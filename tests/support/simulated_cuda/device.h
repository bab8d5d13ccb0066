// A simulated NVIDIA GPU, for results only. A block's threads are coroutines, which take turns at barriers.
// The warp instructions follow NVIDIA's PTX ISA manual, and share no code with the emitters.
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

static const char* fault;
static struct { unsigned x; } threadIdx, blockIdx;
static char* shared_memory;
static unsigned shared_bytes;

template <int N> static const void* aligned(const void* at) {
  if ((size_t)at % N) fault = "misaligned address";
  return at;
}
struct uint2 {
  unsigned x, y;
  uint2(unsigned x, unsigned y) : x(x), y(y) {}
  uint2(const uint2& from) { memcpy(this, aligned<8>(&from), 8); }
  void operator=(const uint2& from) { memcpy((void*)aligned<8>(this), &from, 8); }
};
struct uint4 {
  unsigned x, y, z, w;
  uint4(unsigned x, unsigned y, unsigned z, unsigned w) : x(x), y(y), z(z), w(w) {}
  uint4(const uint4& from) { memcpy(this, aligned<16>(&from), 16); }
  void operator=(const uint4& from) { memcpy((void*)aligned<16>(this), &from, 16); }
};
#define make_uint2 uint2
#define make_uint4 uint4
template <class T> static T min(T a, T b) { return a < b ? a : b; }
template <class T> static T max(T a, T b) { return a > b ? a : b; }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static float __fmul_rn(float a, float b) { return a * b; }
static float __fsub_rn(float a, float b) { return a - b; }
static size_t __cvta_generic_to_shared(const void* at) { return (const char*)at - shared_memory; }

enum { MOST_THREADS = 1024, STACK_BYTES = 1 << 17 };
enum State { READY, AT_BARRIER, IN_WARP, DONE };
static struct { jmp_buf place; State state; bool made; unsigned posted[8]; } threads[MOST_THREADS];
static jmp_buf scheduler;
static void (*body)();

static void wait_as(State state) {
  threads[threadIdx.x].state = state;
  if (!_setjmp(threads[threadIdx.x].place)) _longjmp(scheduler, 1);
}
static void __syncthreads() { wait_as(AT_BARRIER); }
static void live() {
  for (;;) body(), wait_as(DONE);
}

static void resume(unsigned thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  if (threads[thread].made) _longjmp(threads[thread].place, 1);
  threads[thread].made = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
  makecontext(&context, live, 0);
  setcontext(&context);
}

static bool agree(unsigned first, unsigned count) {
  for (unsigned n = 1; n < count; n++)
    if (!fault && threads[first + n].state != threads[first].state) fault = "threads went different ways at a barrier";
  return !fault;
}

// One warp runs as far as it can before the next starts, in either order by turns, which shows a missing barrier.
static const char* launch(void (*kernel)(), unsigned blocks, unsigned count, unsigned bytes) {
  enum { GUARD = 4096 };
  static unsigned turn;
  body = kernel, shared_bytes = bytes, shared_memory = (char*)aligned_alloc(64, bytes + GUARD);
  for (blockIdx.x = blocks; !fault && blockIdx.x--; turn++) {
    memset(shared_memory, 0xff, bytes + GUARD);
    do {
      for (unsigned n = 0; n < count && !fault; n += 32) {
        unsigned first = turn % 2 ? n : count - 32 - n;
        do {
          for (unsigned lane = 0; lane < 32; lane++) resume(first + (turn % 2 ? lane : 31 - lane));
        } while (agree(first, 32) && threads[first].state == IN_WARP);
      }
    } while (agree(0, count) && threads[0].state != DONE);
    for (unsigned n = 0; n < GUARD; n++)
      if (shared_memory[bytes + n] != -1) fault = "a store past the block's shared memory";
  }
  free(shared_memory);
  return fault;
}

// Every lane posts its registers, reads what it needs of the others', and waits for them to do so too.
template <class... Words> static void post(Words... words) {
  unsigned all[] = {__builtin_bit_cast(unsigned, words)...};
  memcpy(threads[threadIdx.x].posted, all, sizeof all);
  wait_as(IN_WARP);
}
static unsigned posted(unsigned lane, unsigned n) { return threads[threadIdx.x / 32 * 32 + lane].posted[n]; }

static float __shfl_xor_sync(unsigned, float value, int distance) {
  post(value);
  value = __uint_as_float(posted(threadIdx.x % 32 ^ distance, 0));
  wait_as(IN_WARP);
  return value;
}

// Lanes 8m to 8m + 7 give the addresses of the rows of matrix m, each 8 elements in 16 aligned bytes.
// Element i of what a lane loads is this one, as 8 * (the lane that gave the row) + column.
extern "C" int loaded_position(int transposed, int lane, int i) {
  int row = lane / 4, column = lane % 4 * 2 + i % 2;
  return i / 2 * 64 + (transposed ? 8 * column + row : 8 * row + column);
}
static unsigned loaded_element(bool transposed, int i) {
  unsigned at = loaded_position(transposed, threadIdx.x % 32, i), address = posted(at / 8, 0);
  if (address % 16 || address + 16 > shared_bytes) return fault = "ldmatrix has a bad address", 0;
  return ((unsigned short*)(shared_memory + address))[at % 8];
}
static void ldmatrix(bool transposed, unsigned* const (&to)[4], unsigned address) {
  post(address);
  for (int m = 0; m < 4; m++) *to[m] = loaded_element(transposed, 2 * m) | loaded_element(transposed, 2 * m + 1) << 16;
  wait_as(IN_WARP);
}
static void ldmatrix_sync_aligned_m8n8_x4_shared_b16(unsigned& a, unsigned& b, unsigned& c, unsigned& d, unsigned at) {
  ldmatrix(false, {&a, &b, &c, &d}, at);
}
static void ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16(unsigned& a, unsigned& b, unsigned& c, unsigned& d, unsigned at) {
  ldmatrix(true, {&a, &b, &c, &d}, at);
}

// Where element i of a lane's fragment lies in its matrix, as row + rows * column. B is given as n by k.
extern "C" int a_position(int lane, int i) { return lane / 4 + (i & 2 ? 8 : 0) + 16 * (lane % 4 * 2 + i % 2 + (i >= 4 ? 8 : 0)); }
extern "C" int b_position(int lane, int i) { return lane / 4 + 8 * (lane % 4 * 2 + i % 2 + (i >= 2 ? 8 : 0)); }
extern "C" int c_position(int lane, int i) { return lane / 4 + (i >= 2 ? 8 : 0) + 16 * (lane % 4 * 2 + i % 2); }

static void mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32(
    float& d0, float& d1, float& d2, float& d3, unsigned a0, unsigned a1, unsigned a2, unsigned a3,
    unsigned b0, unsigned b1, float c0, float c1, float c2, float c3) {
  static float a[16 * 16], b[8 * 16];
  float d[] = {c0, c1, c2, c3};
  int lane = threadIdx.x % 32;
  unsigned left[] = {a0, a1, a2, a3}, right[] = {b0, b1};
  for (int i = 0; i < 8; i++) a[a_position(lane, i)] = __uint_as_float(left[i / 2] >> i % 2 * 16 << 16);
  for (int i = 0; i < 4; i++) b[b_position(lane, i)] = __uint_as_float(right[i / 2] >> i % 2 * 16 << 16);
  wait_as(IN_WARP);
  for (int i = 0; i < 4; i++)
    for (int k = 0, at = c_position(lane, i); k < 16; k++) d[i] += a[at % 16 + 16 * k] * b[at / 16 + 8 * k];
  wait_as(IN_WARP);
  d0 = d[0], d1 = d[1], d2 = d[2], d3 = d[3];
}

static void ex2_approx_ftz_f32(float& y, float x) { y = exp2f(x); }
static void cvt_f32_f16(float& y, unsigned short x) { y = __builtin_bit_cast(_Float16, x); }
static void cvt_rn_f16_f32(unsigned short& y, float x) { y = __builtin_bit_cast(unsigned short, (_Float16)x); }
static unsigned nearest_bfloat16(float x) {
  unsigned bits = __float_as_uint(x), rest = bits & 0xffff;
  return isnan(x) ? 0x7fff : (bits >> 16) + (rest > 0x8000 || (rest == 0x8000 && bits & 0x10000));
}
static void cvt_rn_bf16x2_f32(unsigned& y, float upper, float lower) {
  y = nearest_bfloat16(upper) << 16 | nearest_bfloat16(lower);
}
