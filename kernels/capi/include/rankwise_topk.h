/* Exact row-wise top-k on NVIDIA GPUs. Link with -lrankwise_topk; the driver and NVRTC are loaded at run time.
 *
 * NaN ranks below everything, the two zeros are equal, and ties go to the lowest index. No call changes the thread's
 * current device. */

#ifndef RANKWISE_TOPK_H
#define RANKWISE_TOPK_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { RANKWISE_TOPK_F32 = 0, RANKWISE_TOPK_F16 = 1, RANKWISE_TOPK_BF16 = 2 };

/* The kernels for one type of score on one device, with their workspace. Calls through one handle must not overlap on
 * the device: use one for each stream. */
typedef struct rankwise_topk rankwise_topk;

/* Compiles the kernels, or takes them from the cache on disk, and allocates the workspace. Not to be called during
 * stream capture. Returns NULL on failure. */
rankwise_topk* rankwise_topk_create(int32_t device, int32_t dtype);

/* Queues the selection on `stream`, a cudaStream_t or CUstream. It allocates nothing and does not wait, so a graph can
 * capture it. Returns 0, or -1 on failure. All arrays are device memory, aligned to one element.
 *
 * scores    `rows` rows of `columns` scores, `stride` scores apart.
 * k         Output slots in each row, at most 8192.
 * seq_lens  NULL for full rows. Otherwise row r uses its first seq_lens[r / next_n] - next_n + r % next_n + 1 columns,
 *           clamped to 0..columns. With next_n = 1 that is a length for each row.
 * row_k     NULL, or each row's own k, clamped to 0..k.
 * sorted    Nonzero to order each row's output best first.
 * indices   Receives rows * k indices. Slots left over hold -1.
 * values    NULL, or receives rows * k scores. Slots left over hold -infinity. */
int32_t rankwise_topk_run(const rankwise_topk* handle, const void* scores, int64_t rows, int64_t columns, int64_t stride,
                          int64_t k, const int32_t* seq_lens, int64_t next_n, const int32_t* row_k, int32_t sorted,
                          int32_t* indices, void* values, void* stream);

/* Waits for the device and frees the handle, which may be NULL. Graphs that captured its calls must not run again. */
void rankwise_topk_destroy(rankwise_topk* handle);

/* Why this thread's last failed call failed. The text lasts until its next one does. */
const char* rankwise_topk_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
