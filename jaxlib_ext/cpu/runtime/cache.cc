#include "jaxlib_ext/cpu/runtime/cache.h"

#include <cstdio>
#include <vector>

#include "jaxlib_ext/ffi/tensor.h"

#if defined(_WIN32)
#include <windows.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#else
#include <unistd.h>
#endif

namespace jax_ext {
namespace {

// Each gives 0 or less where the system does not tell.
#if defined(_WIN32)
int64_t ReportedBytes() {
  DWORD bytes = 0;
  GetLogicalProcessorInformation(nullptr, &bytes);
  using Entry = SYSTEM_LOGICAL_PROCESSOR_INFORMATION;
  std::vector<Entry> entries(bytes / sizeof(Entry));
  if (!GetLogicalProcessorInformation(entries.data(), &bytes)) return 0;
  for (const Entry& entry : entries) {
    if (entry.Relationship == RelationCache && entry.Cache.Level == 2) return entry.Cache.Size;
  }
  return 0;
}
#elif defined(__APPLE__)
int64_t Setting(const char* name) {
  int64_t value = 0;  // Some settings fill only its low half.
  size_t bytes = sizeof(value);
  return sysctlbyname(name, &value, &bytes, nullptr, 0) == 0 ? value : 0;
}

// Level 0 is the performance cores, which share a cache in clusters.
int64_t ReportedBytes() {
  return Setting("hw.perflevel0.l2cachesize") / Max(1, Setting("hw.perflevel0.cpusperl2"));
}
#else
int64_t ReportedBytes() {
#if defined(_SC_LEVEL2_CACHE_SIZE)
  if (const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
  // On Arm, only the kernel knows.
  std::FILE* file = std::fopen("/sys/devices/system/cpu/cpu0/cache/index2/size", "r");
  if (!file) return 0;
  int kibibytes = 0;
  const bool read = std::fscanf(file, "%9dK", &kibibytes) == 1;
  std::fclose(file);
  return read ? int64_t{kibibytes} << 10 : 0;
}
#endif

}  // namespace

int64_t CoreCacheBytes() {
  static const int64_t bytes = [] {
    const int64_t reported = ReportedBytes();
    // A larger one is shared by a cluster of cores.
    return reported > 0 ? Clamp(reported, 256 << 10, 2 << 20) : 1 << 20;
  }();
  return bytes;
}

}  // namespace jax_ext
