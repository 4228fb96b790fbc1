// What the parts of the stand-in driver share.
#pragma once
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <mutex>

#include "rig.h"

#define API extern "C" __attribute__((visibility("default"))) int
#define TRY(call) \
  if (int status_ = (call)) return status_

namespace rig {
enum Status {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NOT_INITIALIZED = 3,
  NO_DEVICE = 100,
  INVALID_DEVICE = 101,
  INVALID_IMAGE = 200,
  INVALID_CONTEXT = 201,
  PEER_ACCESS_UNSUPPORTED = 217,
  INVALID_HANDLE = 400,
  ILLEGAL_STATE = 401,
  NOT_FOUND = 500,
  NOT_READY = 600,
  ALREADY_REGISTERED = 712,
  NOT_REGISTERED = 713,
  CAPTURE_UNSUPPORTED = 900,
  CAPTURE_INVALIDATED = 901,
  CAPTURE_MERGE = 902,
  CAPTURE_UNMATCHED = 903,
  CAPTURE_UNJOINED = 904,
  CAPTURE_ISOLATION = 905,
  CAPTURE_IMPLICIT = 906,
  CAPTURED_EVENT = 907,
  CAPTURE_WRONG_THREAD = 908,
};

constexpr int MAX_DEVICES = 8;
using Lock = std::unique_lock<std::mutex>;
using Work = std::function<void()>;

// State that threads may still use while the process exits.
template <class T>
T& immortal() {
  return *new T;
}

inline long setting(const char* name, long otherwise) {
  const char* text = getenv(name);
  return text && *text ? atol(text) : otherwise;
}

// Says on standard error why a call is refused, and returns `status`.
int refuse(Status status, const char* why);

// device.cpp. A device is an ordinal of this process; a card is its number before CUDA_VISIBLE_DEVICES.
extern thread_local int current;  // -1: none
int need_context();
int card_of(int device);  // -1: not visible
int device_of(int card);  // -1: not visible
bool has_access(int device, int peer);

// memory.cpp. Whether the current device can touch a range.
bool is_reachable(uintptr_t address, size_t bytes);
// Makes a module's variable part of its device's memory.
void add_variable(uintptr_t address, size_t bytes, int device);

// lanes.cpp. Runs a kernel to its end.
void run_grid(void (*kernel)(const void*), const void* args, unsigned blocks, unsigned threads);

// stream.cpp
bool is_urgent(void* stream);
int submit(void* stream, Work work);
int submit_and_wait(void* stream, Work work);  // in a capture it does not wait
int unsafe_in_capture();                       // fails where a capture forbids what cannot be captured
int wait_for_device();                         // also `unsafe_in_capture`
// As on a card, a call that frees holds this while it waits for the device, and so nothing can be enqueued.
extern std::mutex freeing;
}  // namespace rig
