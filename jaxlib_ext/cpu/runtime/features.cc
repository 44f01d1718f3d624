#include "jaxlib_ext/cpu/runtime/features.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif
#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace jax_ext {
namespace {

struct InstructionSet {
  const char* name;
  Features features;
};

// The default is the first that the processor has, and that needs no feature which is slow on it.
constexpr InstructionSet kInstructionSets[] = {
    {"avx512_bf16", kAvx2 | kAvx512 | kAvx512Vnni | kAvx512Bf16},
    {"amx", kAvx2 | kAvx512 | kAvx512Vnni | kAmx | kAmxHardware},
    {"avx512_vnni", kAvx2 | kAvx512 | kAvx512Vnni},
    {"avx512", kAvx2 | kAvx512},
    {"avx2_vnni", kAvx2 | kAvxVnni},
    {"avx2", kAvx2},
    {"neon_bf16", kNeon | kNeonDot | kNeonBf16},
    {"neon_dot", kNeon | kNeonDot},
    {"neon", kNeon},
    {"baseline", 0},
};

// It runs on any processor, beside the features of the default.
constexpr char kEmulatedAmx[] = "amx_emulated";

bool HasAll(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

struct Processor {
  Features features = 0;
  Features not_known_to_gain = kAmx;  // Those kernels have yet to run on a real processor.
};

#if defined(__x86_64__)
// Asked directly, because `__builtin_cpu_supports` needs a library that clang lacks on Windows.
struct Cpuid {
  explicit Cpuid(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }

  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;  // They stay 0 if the processor has no such leaf.
};

// Which registers the system saves when it switches threads.
unsigned SavedRegisters() {
  if (!HasAll(Cpuid(1).ecx, bit_OSXSAVE)) return 0;
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

Processor Detect() {
  constexpr unsigned kYmm = 0x06, kZmm = 0xe6, kAvxVnniBit = 1 << 4, kBfloat16Bit = 1 << 5;
  const Cpuid extended(7);
  Processor processor;
  if (HasAll(SavedRegisters(), kYmm) && HasAll(Cpuid(1).ecx, bit_AVX | bit_FMA | bit_F16C) &&
      HasAll(extended.ebx, bit_AVX2)) {
    processor.features |= kAvx2;
  }
  if (HasAll(SavedRegisters(), kZmm) &&
      HasAll(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)) {
    processor.features |= kAvx512;
  }
  if (HasAll(extended.ecx, bit_AVX512VNNI)) processor.features |= kAvx512Vnni;
  const unsigned later = extended.eax >= 1 ? Cpuid(7, 1).eax : 0;
  if (HasAll(later, kAvxVnniBit)) processor.features |= kAvxVnni;
  if (HasAll(later, kBfloat16Bit)) processor.features |= kAvx512Bf16;
  if (Cpuid(0).ebx != signature_AMD_ebx) processor.not_known_to_gain |= kAvx512Bf16;
  constexpr unsigned kTileState = 3 << 17, kAmxBits = 1 << 22 | 1 << 24 | 1 << 25;
  if (HasAll(SavedRegisters(), kTileState) && HasAll(extended.edx, kAmxBits)) {
    processor.features |= kAmx | kAmxHardware;
  }
  return processor;
}
#elif defined(__aarch64__)
Processor Detect() {
  Processor processor{kNeon};
#if defined(__ARM_FEATURE_DOTPROD)
  processor.features |= kNeonDot;
#elif defined(__linux__)
  constexpr unsigned kDotBit = 1 << 20;
  if (getauxval(AT_HWCAP) & kDotBit) processor.features |= kNeonDot;
#endif
#if defined(__linux__)
  constexpr unsigned kBfloat16Bit = 1 << 14;
  if (getauxval(AT_HWCAP2) & kBfloat16Bit) processor.features |= kNeonBf16;
#endif
  return processor;
}
#else
Processor Detect() { return {}; }
#endif

// Linux lends the tile registers only to a process that asks. It refuses if a thread's alternate
// signal stack is too small for them, and forbids such stacks afterwards. So we ask only on demand.
bool MayUseTiles() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return true;
#endif
}

std::vector<InstructionSet> Supported() {
  static const Processor processor = Detect();
  std::vector<InstructionSet> sets;
  for (const InstructionSet& set : kInstructionSets) {
    if (HasAll(processor.features, set.features)) sets.push_back(set);
  }
  std::stable_partition(sets.begin(), sets.end(), [](const InstructionSet& set) {
    return (set.features & processor.not_known_to_gain) == 0;
  });
  sets.push_back({kEmulatedAmx, sets.front().features | kAmx});
  return sets;
}

std::atomic<Features> enabled{Supported().front().features};

}  // namespace

bool AreEnabled(Features features) { return HasAll(enabled, features); }

std::vector<std::string> SupportedInstructionSets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : Supported()) names.push_back(set.name);
  return names;
}

void SelectInstructionSet(const std::string& name) {
  std::string names;
  for (const InstructionSet& set : Supported()) {
    if (name == set.name) {
      // Without the registers, the same vectors run alone.
      const bool refused = (set.features & kAmxHardware) && !MayUseTiles();
      enabled = refused ? set.features & ~(kAmx | kAmxHardware) : set.features;
      return;
    }
    names += (names.empty() ? "" : ", ") + std::string(set.name);
  }
  throw std::invalid_argument("expected an instruction set that this processor has (" + names +
                              "), got '" + name + "'");
}

std::string SelectedInstructionSet() {
  if (AreEnabled(kAmx) && !AreEnabled(kAmxHardware)) return kEmulatedAmx;
  const auto is_enabled = [](const InstructionSet& set) { return AreEnabled(set.features); };
  return std::find_if(std::begin(kInstructionSets), std::end(kInstructionSets), is_enabled)->name;
}

}  // namespace jax_ext
