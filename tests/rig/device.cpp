// Devices, contexts, modules and launches.
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <sstream>
#include <string>
#include <vector>

#include "driver.hpp"

namespace rig {
namespace {
constexpr size_t MAX_ARGS = 4096;
std::atomic<bool> started;
// A context is the address of its flag, which says that it has been retained.
std::atomic<bool> contexts[MAX_DEVICES];

const std::vector<int>& cards() {
  static const auto& cards = *[] {
    auto* cards = new std::vector<int>;
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    std::istringstream list(visible ? visible : "0,1,2,3,4,5,6,7");
    long count = std::min<long>(setting("RIG_DEVICES", MAX_DEVICES), MAX_DEVICES);
    for (int card; list >> card && card >= 0 && card < count; list.ignore()) cards->push_back(card);
    return cards;
  }();
  return cards;
}

int check(int device) { return !started ? NOT_INITIALIZED : card_of(device) < 0 ? INVALID_DEVICE : SUCCESS; }

struct Module {
  int device;
  void* library;
};

struct Function {
  int device;
  void (*kernel)(const void*);
  size_t parameter_bytes;
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void *stream, *attributes;
  unsigned attribute_count;
};

struct alignas(64) Line {
  unsigned char bytes[64];
};
}  // namespace

thread_local int current = -1;

int refuse(Status status, const char* why) {
  fprintf(stderr, "rig: %s (error %d)\n", why, status);
  return status;
}

int need_context() { return current < 0 ? refuse(INVALID_CONTEXT, "no context is current") : SUCCESS; }
int card_of(int device) { return size_t(device) < cards().size() ? cards()[device] : -1; }

int device_of(int card) {
  auto found = std::find(cards().begin(), cards().end(), card);
  return found == cards().end() ? -1 : int(found - cards().begin());
}

bool has_access(int device, int peer) {
  const char* groups = getenv("RIG_PEERS");
  if (device == peer || !groups) return true;
  std::istringstream list(groups);
  for (std::string group; getline(list, group, ',');) {
    auto has = [&](int member) { return group.find(char('0' + card_of(member))) != group.npos; };
    if (has(device) && has(peer)) return true;
  }
  return false;
}

API cuInit(unsigned flags) {
  TRY(flags ? INVALID_VALUE : cards().empty() ? NO_DEVICE : int(setting("RIG_INIT_ERROR", 0)));
  return started = true, SUCCESS;
}

API cuDriverGetVersion(int* version) { return *version = 13000, SUCCESS; }
API cuGetErrorString(int, const char** text) { return *text = "refused by the stand-in driver", SUCCESS; }
API cuDeviceGetCount(int* count) { return *count = int(cards().size()), check(0); }
API cuDeviceGet(int* device, int ordinal) { return *device = ordinal, check(ordinal); }
API cuDeviceGetName(char* name, int length, int device) { return snprintf(name, length, "Stand-in"), check(device); }

API cuDeviceGetPCIBusId(char* id, int length, int device) {
  return snprintf(id, length, "FFFF:%02X:00.0", 0xA0 + card_of(device)), check(device);
}

API cuDeviceGetUuid_v2(char* uuid, int device) { return memset(uuid, 0xA0 + card_of(device), 16), check(device); }

API cuDeviceGetAttribute(int* value, int attribute, int device) {
  switch (attribute) {
    case 10: *value = int(setting("RIG_WAVE", 32)); break;
    case 16: *value = int(setting("RIG_MULTIPROCESSORS", 8)); break;
    case 75: *value = 9; break;
    // The target tells the compiler the wave's width: sm_90 has 32 lanes and sm_91 has 64.
    case 76: *value = setting("RIG_WAVE", 32) == 64; break;
    default: *value = 0;
  }
  return check(device);
}

API cuDeviceCanAccessPeer(int* can, int device, int peer) {
  TRY(check(device) ?: check(peer));
  return *can = device != peer && has_access(device, peer), SUCCESS;
}

API cuDeviceGetP2PAttribute(int* value, int attribute, int device, int peer) {
  TRY(device == peer ? INVALID_DEVICE : cuDeviceCanAccessPeer(value, device, peer));
  if (attribute == 3 && setting("RIG_PCIE", 0)) *value = 0;
  return SUCCESS;
}

API cuDevicePrimaryCtxRetain(void** context, int device) {
  TRY(check(device));
  return contexts[device] = true, *context = &contexts[device], SUCCESS;
}

API cuCtxGetCurrent(void** context) { return *context = current < 0 ? nullptr : &contexts[current], check(0); }
API cuCtxGetDevice(int* device) { return *device = current, need_context(); }

API cuCtxSetCurrent(std::atomic<bool>* context) {
  if (context && (context < contexts || context >= std::end(contexts) || !*context)) return INVALID_CONTEXT;
  return current = context ? int(context - contexts) : -1, check(0);
}

API farside_rig_set_device(int ordinal) {
  void* context;
  TRY(cuInit(0) ?: cuDevicePrimaryCtxRetain(&context, ordinal));
  return current = ordinal, SUCCESS;
}

// An image is its length and then a shared object. As on a card, loading waits for running kernels.
API cuModuleLoadData(Module** module, const char* image) {
  TRY(wait_for_device());
  uint64_t bytes;
  memcpy(&bytes, image, sizeof bytes);
  // The descriptor stays open, which keeps the library's name unique.
  int fd = memfd_create("rig-module", MFD_CLOEXEC);
  if (write(fd, image + sizeof bytes, bytes) != ssize_t(bytes)) return INVALID_IMAGE;
  void* library = dlopen(("/proc/self/fd/" + std::to_string(fd)).c_str(), RTLD_NOW);
  if (!library) return refuse(INVALID_IMAGE, dlerror());
  return *module = new Module{current, library}, SUCCESS;
}

API cuModuleGetFunction(Function** function, Module* module, const char* name) {
  auto* kernel = dlsym(module->library, ("rig_call_" + std::string(name)).c_str());
  auto* bytes = static_cast<size_t*>(dlsym(module->library, ("rig_bytes_" + std::string(name)).c_str()));
  if (!kernel) return NOT_FOUND;
  return *function = new Function{module->device, reinterpret_cast<void (*)(const void*)>(kernel), *bytes}, SUCCESS;
}

API cuModuleGetGlobal_v2(uintptr_t* address, size_t* bytes, Module* module, const char* name) {
  Dl_info where;
  const Elf64_Sym* symbol = nullptr;
  void* variable = dlsym(module->library, name);
  if (!variable || !dladdr1(variable, &where, (void**)&symbol, RTLD_DL_SYMENT)) return NOT_FOUND;
  *address = uintptr_t(variable), *bytes = symbol->st_size;
  return add_variable(*address, *bytes, module->device), SUCCESS;
}

API farside_rig_launch(void (*kernel)(const void*), unsigned blocks, unsigned threads, const void* args, size_t bytes,
                       void* stream) {
  if (!blocks || !threads || threads > 1024 || bytes > MAX_ARGS)
    return refuse(INVALID_VALUE, "a launch is out of range");
  // What the caller did not pass is rubbish.
  std::vector<Line> copy(MAX_ARGS / sizeof(Line));
  memset(copy.data(), 0xA5, MAX_ARGS);
  if (bytes) memcpy(copy.data(), args, bytes);
  static std::atomic<int> running;
  const bool yields = setting("RIG_FULL", 0) && is_urgent(stream);
  return submit(stream, [=] {
    while (yields && running) usleep(100);
    running++, run_grid(kernel, copy.data(), blocks, threads), running--;
  });
}

API cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** parameters, void** extra) {
  TRY(need_context());
  if (function->device != current) return refuse(INVALID_HANDLE, "the kernel was loaded on another device");
  if (parameters || extra[0] != (void*)1 || extra[2] != (void*)2 || extra[4]) return INVALID_VALUE;
  if (config->grid[1] * config->grid[2] * config->block[1] * config->block[2] != 1) return INVALID_VALUE;
  size_t bytes = *static_cast<size_t*>(extra[3]);
  if (bytes > function->parameter_bytes) return refuse(INVALID_VALUE, "the arguments are longer than the parameter");
  return farside_rig_launch(function->kernel, config->grid[0], config->block[0], extra[1], bytes, config->stream);
}
}  // namespace rig
