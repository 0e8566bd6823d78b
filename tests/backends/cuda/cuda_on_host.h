// Just enough of CUDA to run a generated kernel on the host. A block's threads take turns, as fibers.
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

extern "C" {
#define UNARY(name) double name(double); float name##f(float);
#define BINARY(name) double name(double, double); float name##f(float, float);
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(cbrt) UNARY(ceil) UNARY(cos)
UNARY(cosh) UNARY(erf) UNARY(erfc) UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(fabs) UNARY(floor) UNARY(log)
UNARY(log10) UNARY(log1p) UNARY(log2) UNARY(rint) UNARY(sin) UNARY(sinh) UNARY(sqrt) UNARY(tan) UNARY(tanh)
UNARY(trunc) BINARY(atan2) BINARY(copysign) BINARY(fmod) BINARY(hypot) BINARY(pow)
}

static struct { unsigned x, y; } threadIdx, blockIdx, blockDim;

const unsigned MOST_THREADS = 1024, STACK_BYTES = 65536;
static ucontext_t scheduler, fibers[MOST_THREADS];
static char stacks[MOST_THREADS][STACK_BYTES];
static unsigned current, ended;

static void __syncthreads() { swapcontext(&fibers[current], &scheduler); }

template <class T> static T __shfl_xor_sync(unsigned, T value, unsigned gap) {
  static T offered[MOST_THREADS];
  if (gap >= 32) __builtin_trap();  // A shuffle stays within its warp.
  offered[current] = value;
  __syncthreads();
  value = offered[current ^ gap];
  __syncthreads();
  return value;
}

static void (*body)(void**);
static void** arguments;

static void fiber() {
  body(arguments);
  ++ended;
}

static void become(unsigned thread) {
  current = thread;
  threadIdx = {thread % blockDim.x, thread / blockDim.x};
}

// Returns nonzero if some threads ended while others waited at a barrier.
static int run(void (*kernel)(void**), bool has_barriers, unsigned blocks, unsigned x, unsigned y, void** given) {
  body = kernel, arguments = given, blockDim = {x, y};
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (unsigned thread = 0; thread < x * y; ++thread) {
      become(thread);
      if (!has_barriers) {
        kernel(given);
        continue;
      }
      getcontext(&fibers[thread]);
      fibers[thread].uc_stack = {stacks[thread], 0, STACK_BYTES};
      fibers[thread].uc_link = &scheduler;
      makecontext(&fibers[thread], fiber, 0);
    }
    for (ended = 0; has_barriers && !ended;) {
      for (unsigned thread = 0; thread < x * y; ++thread) {
        become(thread);
        swapcontext(&scheduler, &fibers[thread]);
      }
      if (ended && ended != x * y) return 1;
    }
  }
  return 0;
}
