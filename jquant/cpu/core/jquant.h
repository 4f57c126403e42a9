/* The CPU core's interface. It knows neither JAX nor torch.
 *
 * Every function is safe to call from several threads. Those that return a string return NULL on
 * success, and else a static message. Buffer sizes are checked before anything is read. */
#ifndef JQUANT_H_
#define JQUANT_H_

#include <stdint.h>

#define JQ_EXPORT __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* Raise this, and its twin in library.py, with any change to this file or to the FFI calls.
 * If an export's call would then be misread, raise the version in array/ops/cpu.py too. */
enum { JQ_ABI = 3 };

enum { JQ_F32, JQ_BF16, JQ_F16, JQ_E4M3, JQ_E8M0, JQ_I8, JQ_U8, JQ_DTYPES };
enum { JQ_INT, JQ_TABLE, JQ_FLOAT };
enum { JQ_SCALE, JQ_OUTER_SCALE, JQ_ZERO, JQ_OFFSET, JQ_OUTER_OFFSET, JQ_GRIDS };

typedef struct {
  const void* data;
  int64_t bytes;
} jq_buffer;

/* One value per tile of `inputs` x `outputs` weights. Zero inputs: the weight has no such grid. */
typedef struct {
  int64_t dtype, inputs, outputs;
} jq_grid;

/* See spec.py for what a weight means, and layout.py for the order of its codes. */
typedef struct {
  int64_t inputs, outputs;
  int64_t bits, kind;
  int64_t zero_code;     /* JQ_INT: the code whose value is zero. */
  int64_t mantissa_bits; /* JQ_FLOAT. */
  float table[16];       /* JQ_TABLE, and JQ_INT of up to 4 bits: the value of each code. */
  uint8_t bytes[16];     /* JQ_TABLE: table[i] is about (bytes[i] - 128) * byte_step. */
  double byte_step;
  jq_grid grids[JQ_GRIDS];
  int64_t hadamard; /* The side of the blocks in which x is first rotated: 0, or from 4 up. */
} jq_spec;

/* y = x @ weight, as float32 [stack, rows, outputs]. */
typedef struct {
  const jq_spec* spec;
  jq_buffer codes, grids[JQ_GRIDS];
  float* y;
  int64_t y_bytes;
} jq_product;

/* Multiplies float32 x [stack, rows, inputs] by each of `count` stacks of weights. An x of just
 * [rows, inputs] serves every member. With `fast`, x may be rounded to int8 in blocks of 32. Blocks
 * of whole numbers within 127 keep their values. With a stack of one, a row of -0 is padding, and
 * is skipped. */
JQ_EXPORT const char* jq_matmul(jq_buffer x, int64_t stack, int64_t rows,
                                const jq_product* products, int64_t count, int fast);

/* Multiplies each row of x [rows, inputs] by the member of the stack that it names, into y [rows,
 * outputs]. A member out of range gives NaN. Rows are copied only if a member's are not adjacent.
 */
JQ_EXPORT const char* jq_gathered_matmul(jq_buffer x, const int32_t* members, int64_t rows,
                                         int64_t stack, const jq_product* product, int fast);

/* Each query token attends, by itself, to the positions that its mask allows. */
typedef struct {
  int64_t batch, tokens, heads, kv_heads, length, depth; /* `depth` is a multiple of 16. */
  int64_t dtype;                                         /* Of the keys and values. */
  jq_buffer queries;      /* float32 [batch, tokens, heads, depth], scaled. */
  jq_buffer keys, values; /* [batch, kv_heads, length, depth]. */
  jq_buffer mask;         /* bool [batch, tokens, length]. */
  float* y;               /* Shaped as the queries. */
  /* For JQ_I8 and JQ_E4M3: float32 [batch, kv_heads, length], what the largest code stands for. */
  jq_buffer key_peaks, value_peaks;
  /* Each is float32, or empty. A cap c turns a score s into c * tanh(s / c). Sinks [heads] are the
   * scores of one more position, whose value is zero. */
  jq_buffer cap, sinks;
} jq_attention;

JQ_EXPORT const char* jq_attend(const jq_attention* attention);

JQ_EXPORT int jq_abi(void);

/* The instruction sets that this CPU has, best first; NULL past the last. */
JQ_EXPORT const char* jq_isa(int index);
JQ_EXPORT const char* jq_use_isa(const char* name);

/* How many threads share the work, the caller among them. */
JQ_EXPORT void jq_use_threads(int count);

/* Runs the calling thread's work on `count` threads of OpenMP, not on the core's own, until it is
 * called again with NULL. `team` is GOMP_parallel. Two sets of spinning threads slow each other. */
typedef void (*jq_team)(void (*work)(void*), void* context, unsigned count, unsigned flags);
JQ_EXPORT void jq_borrow_threads(jq_team team, int count);

#ifdef __cplusplus
}
#endif

#endif /* JQUANT_H_ */
