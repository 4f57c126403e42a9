// Picks the kernels for this CPU at run time.
#include <atomic>
#include <cstring>
#include <vector>

#include "kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#endif

namespace jquant {

extern const Kernels kernels_avx512, kernels_avx512bw, kernels_avxvnni, kernels_avx2, kernels_neon,
    kernels_portable;

namespace {

struct Isa {
  const char* name;
  const Kernels* kernels;
};

#if JQ_HAS_avx512 || JQ_HAS_avx512bw
bool has_avx512() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512dq");
}
#endif

std::vector<Isa> detect() {
  std::vector<Isa> found;
#if JQ_HAS_avx512
  if (has_avx512() && __builtin_cpu_supports("avx512vnni")) {
    found.push_back({"avx512", &kernels_avx512});
  }
#endif
#if JQ_HAS_avx512bw
  if (has_avx512()) found.push_back({"avx512bw", &kernels_avx512bw});
#endif
#if JQ_HAS_avx2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#if JQ_HAS_avxvnni
    unsigned eax, ebx, ecx, edx;
    if (__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 4)) {
      found.push_back({"avxvnni", &kernels_avxvnni});
    }
#endif
    found.push_back({"avx2", &kernels_avx2});
  }
#endif
#if JQ_HAS_neon && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back({"neon", &kernels_neon});
#elif JQ_HAS_neon && defined(__APPLE__)
  found.push_back({"neon", &kernels_neon});
#endif
  found.push_back({"portable", &kernels_portable});
  return found;
}

const std::vector<Isa>& available() {
  static const std::vector<Isa> isas = detect();
  return isas;
}

std::atomic<const Kernels*> chosen{nullptr};

}  // namespace

const Kernels& active_kernels() {
  const Kernels* kernels = chosen.load();
  return kernels ? *kernels : *available().front().kernels;
}

}  // namespace jquant

int jq_abi() { return JQ_ABI; }

const char* jq_isa(int index) {
  const auto& isas = jquant::available();
  return size_t(index) < isas.size() ? isas[index].name : nullptr;
}

const char* jq_use_isa(const char* name) {
  for (const auto& isa : jquant::available()) {
    if (std::strcmp(isa.name, name) == 0) {
      jquant::chosen = isa.kernels;
      return nullptr;
    }
  }
  return "this CPU lacks that instruction set";
}
