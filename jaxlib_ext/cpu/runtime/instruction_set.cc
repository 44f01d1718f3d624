#include "jaxlib_ext/cpu/runtime/instruction_set.h"

#include <atomic>
#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace jax_ext {
namespace {

#define JAX_EXT_ENUMERATOR(build, unused) build,
enum class Build { JAX_EXT_EACH_BUILD(JAX_EXT_ENUMERATOR, ) };

struct InstructionSet {
  const char* name;
  Build build;
  bool pair_products = false;
};

#if defined(__x86_64__)
// Asked directly, because `__builtin_cpu_supports` needs a library that clang lacks on Windows.
struct Leaf {
  explicit Leaf(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }

  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;  // They stay 0 if the processor has no such leaf.
};

bool HasAll(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Which registers the system saves when it switches threads.
unsigned SavedRegisters() {
  if (!HasAll(Leaf(1).ecx, bit_OSXSAVE)) return 0;
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}
#endif

std::vector<InstructionSet> Detect() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  constexpr unsigned kYmm = 0x06, kZmm = 0xe6, kBfloat16 = 1 << 5;
  const Leaf extended(7);
  if (HasAll(SavedRegisters(), kYmm) && HasAll(Leaf(1).ecx, bit_AVX | bit_FMA | bit_F16C) &&
      HasAll(extended.ebx, bit_AVX2)) {
    if (HasAll(SavedRegisters(), kZmm) &&
        HasAll(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)) {
      sets.push_back({"avx512", Build::avx512});
      if (extended.eax >= 1 && HasAll(Leaf(7, 1).eax, kBfloat16)) {
        // It has been measured to gain on AMD's processors alone.
        sets.insert(Leaf(0).ebx == signature_AMD_ebx ? sets.begin() : sets.end(),
                    {"avx512_bf16", Build::avx512, true});
      }
    }
    sets.push_back({"avx2", Build::avx2});
  }
#elif defined(__aarch64__)
  sets.push_back({"neon", Build::neon});
#endif
  sets.push_back({"baseline", Build::baseline});
  return sets;
}

const std::vector<InstructionSet>& Supported() {
  static const auto* sets = new std::vector<InstructionSet>(Detect());
  return *sets;
}

std::atomic<size_t> selected{0};

}  // namespace

std::vector<std::string> SupportedInstructionSets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : Supported()) names.push_back(set.name);
  return names;
}

std::string SelectedInstructionSet() { return Supported()[selected].name; }

int SelectedBuild() { return static_cast<int>(Supported()[selected].build); }

bool SelectedHasPairProducts() { return Supported()[selected].pair_products; }

void SelectInstructionSet(const std::string& name) {
  std::string names;
  for (size_t i = 0; i < Supported().size(); ++i) {
    if (name == Supported()[i].name) {
      selected = i;
      return;
    }
    names += (i ? ", " : "") + std::string(Supported()[i].name);
  }
  throw std::invalid_argument("expected an instruction set that this processor has (" + names +
                              "), got '" + name + "'");
}

}  // namespace jax_ext
