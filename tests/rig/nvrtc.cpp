// The stand-in for NVRTC: the host's C++ compiler, making a shared object.
#include <dlfcn.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <string>

#include "driver.hpp"

namespace {
namespace fs = std::filesystem;
constexpr int COMPILATION_FAILED = 6;

struct Program {
  std::map<std::string, std::string> files;
  std::string log, code;
};

std::string read(const fs::path& path) { return (std::ostringstream() << std::ifstream(path).rdbuf()).str(); }

// For each `extern "C"` function defined in preprocessed `source`: a way to call it, and its parameter's size.
std::string entries(const std::string& source) {
  std::string text = R"(
    template <class A> void rig_call(void (*kernel)(A), const void* args) { kernel(*static_cast<const A*>(args)); }
    template <class A> constexpr unsigned long rig_bytes(void (*)(A)) { return sizeof(A); }
  )";
  for (size_t at = 0; (at = source.find("extern \"C\"", at + 1)) != source.npos;) {
    size_t body = source.find_first_of("{;", at), open = source.rfind('(', body);
    if (source[body] != '{' || open == source.npos || open < at) continue;
    size_t end = source.find_last_not_of(" \n", open - 1), start = source.find_last_of(" \n)", end) + 1;
    std::string name = source.substr(start, end + 1 - start);
    text += "extern \"C\" void rig_call_" + name + "(const void* args) { rig_call(" + name + ", args); }\n";
    text += "extern \"C\" const unsigned long rig_bytes_" + name + " = rig_bytes(" + name + ");\n";
  }
  return text;
}
}  // namespace

extern "C" __attribute__((visibility("default"))) const char* nvrtcGetErrorString(int) { return "compilation failed"; }

API nvrtcCreateProgram(Program** program, const char* source, const char*, int count, char** headers, char** names) {
  *program = new Program{{{"kernel.cpp", source}}, {}, {}};
  while (count--) (*program)->files[names[count]] = headers[count];
  return 0;
}

API nvrtcCompileProgram(Program* program, int count, char** options) {
  std::string folder = fs::temp_directory_path() / "rig-XXXXXX";
  if (!mkdtemp(folder.data())) return COMPILATION_FAILED;
  for (auto& [name, text] : program->files) {
    fs::create_directories((fs::path(folder) / name).parent_path());
    std::ofstream(fs::path(folder) / name) << text;
  }
  bool wide = false;
  while (count--) wide |= strstr(options[count], "sm_91") != nullptr;
  auto compile = [&](const std::string& rest) {
    return !system(
        ("cd '" + folder + "' && c++ -std=c++17 -ffp-contract=off -fno-strict-aliasing -I. 2>log " + rest).c_str());
  };
  // As with NVRTC, there are no standard headers.
  bool built = compile(std::string("-E -nostdinc kernel.cpp -o all.ii -D__global__= -D__device__= ") +
                       "'-D__launch_bounds__(...)=' -DFARSIDE_HOST_WAVE=" + (wide ? "64" : "32"));
  std::string more = entries(read(folder + "/all.ii"));
  std::ofstream(folder + "/all.ii", std::ios::app) << more;
  Dl_info self;
  dladdr(reinterpret_cast<void*>(nvrtcGetErrorString), &self);
  std::string driver = fs::absolute(self.dli_fname).replace_filename("libcuda.so.1");
  built = built &&
          compile("-O1 -g1 -shared -fPIC -fno-semantic-interposition -fno-gnu-unique -Wl,-Bsymbolic all.ii -o code '" +
                  driver + "' $RIG_FLAGS");
  program->log = read(folder + "/log");
  std::string code = read(folder + "/code");
  uint64_t bytes = code.size();
  program->code = std::string(reinterpret_cast<char*>(&bytes), sizeof bytes) + code;
  fs::remove_all(folder);
  return built ? 0 : COMPILATION_FAILED;
}

API nvrtcGetProgramLogSize(Program* program, size_t* bytes) { return *bytes = program->log.size() + 1, 0; }
API nvrtcGetProgramLog(Program* program, char* log) { return strcpy(log, program->log.c_str()), 0; }
API nvrtcGetCUBINSize(Program* program, size_t* bytes) { return *bytes = program->code.size(), 0; }
API nvrtcGetCUBIN(Program* program, char* code) { return program->code.copy(code, program->code.size()), 0; }
API nvrtcDestroyProgram(Program** program) { return delete *program, 0; }
