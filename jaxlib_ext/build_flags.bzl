"""How the native code is compiled. Bazel loads this file and setup.py runs it as Python."""

# Contraction is off because a backward pass must recompute the forward's logits bit for bit:
# kernels ask for each fused multiply-add by name.
COMMON_FLAGS = [
    "-std=c++17",
    "-O3",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fvisibility=hidden",
    "-pthread",
    "-Wall",
]

# Each *.simd.cc file is compiled once for every instruction set of the machine's architecture.
INSTRUCTION_SETS = {
    "baseline": {"architecture": "any", "flags": []},
    "avx2": {"architecture": "x86_64", "flags": ["-mavx2", "-mfma", "-mf16c"]},
    "avx512": {
        "architecture": "x86_64",
        "flags": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c"],
    },
    "neon": {"architecture": "aarch64", "flags": []},
}

def simd_flags(name):
    """The flags, besides the common ones, that build the kernels for one instruction set."""
    macros = ["-DJAX_EXT_ISA=" + name, "-DJAX_EXT_ISA_" + name.upper()]

    # Without this, a microkernel's speed moves by 15% with where the linker happens to put it.
    return INSTRUCTION_SETS[name]["flags"] + macros + ["-falign-loops=64"]

# A GPU plugin is common/, the descriptor, these, one vendor's source and gpu/module.cc.
GPU_CORE = ["gpu/rnn.cc", "gpu/rnn_plan.cc"]
GPU_VENDORS = {
    "cuda": {
        "source": "gpu/cudnn_rnn.cc",
        "flags": [],
        "libraries": ["libcudnn.so.9", "libcudart.so.13"],
    },
    "rocm": {
        "source": "gpu/miopen_rnn.cc",
        "flags": ["-D__HIP_PLATFORM_AMD__"],
        "libraries": ["libMIOpen.so", "libamdhip64.so"],
    },
}
