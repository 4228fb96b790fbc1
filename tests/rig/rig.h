/* A stand-in for CUDA's driver and NVRTC that runs kernels on the CPU. These are its calls beyond theirs.
 *
 * Variables:
 *   CUDA_VISIBLE_DEVICES  numbers, as for CUDA
 *   RIG_DEVICES           how many devices there are (8)
 *   RIG_PEERS             groups of devices that have peer access, such as 0123,4567 or none (all)
 *   RIG_PCIE              1: peer access is over PCIe, not NVLink
 *   RIG_WAVE              32 or 64 lanes a wave (32)
 *   RIG_MULTIPROCESSORS   of each device (8)
 *   RIG_FULL              1: running kernels leave no room for one of higher priority
 *   RIG_MEMORY_MIB        of each device, in each process (16384)
 *   RIG_FLAGS             more flags for the compiler of kernels, such as a sanitizer's
 *   RIG_INIT_ERROR        what cuInit returns (0)
 *
 * Calls are checked as a driver checks them. A plain load or store is not: all memory is the host's.
 */
#pragma once
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Enqueues a kernel that was built for the host. Every lane calls `kernel` with one shared copy of the
 * `bytes` at `args`. Returns a CUresult; `stream` is a CUstream of the current device. */
int farside_rig_launch(void (*kernel)(const void* args), unsigned blocks, unsigned threads, const void* args,
                       size_t bytes, void* stream);

/* As cudaSetDevice, which also starts the driver. */
int farside_rig_set_device(int ordinal);

#ifdef __cplusplus
}
#endif
