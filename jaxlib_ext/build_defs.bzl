"""How the native code is compiled. build/bazel_files.py runs this file as Python too."""

load("@rules_cc//cc:defs.bzl", "cc_library")

# Contraction is off because a backward pass must recompute the forward's logits bit for bit:
# kernels ask for each fused multiply-add by name.
COPTS = [
    "-std=c++17",
    "-O3",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fvisibility=hidden",
    "-Wall",
]

# For code that runs on import. At -O3, pybind11 takes as long to compile as the largest kernel.
BINDING_COPTS = COPTS + ["-O1"]

# Each has a header of its name in cpu/simd, and is listed in cpu/runtime/dispatch.h.
INSTRUCTION_SETS = {
    "baseline": {"cpu": None, "copts": []},
    "avx2": {"cpu": "x86_64", "copts": ["-mavx2", "-mfma", "-mf16c"]},
    "avx512": {
        "cpu": "x86_64",
        "copts": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c"],
    },
    "neon": {"cpu": "aarch64", "copts": []},
}

# Each vendor's libraries. The ROCm plugin links its own, and its wheel leaves them out. Only tests
# link NVIDIA's.
GPU_LIBRARIES = {
    "cuda": ["libcudnn.so.9", "libcudart.so.13"],
    "rocm": ["libMIOpen.so", "libamdhip64.so"],
}

def simd_library(name, srcs, hdrs = [], deps = [], visibility = None):
    """A C++ library that is compiled once for each instruction set of the target's architecture.

    Args:
      name: of the library that holds all the builds.
      srcs: its *.simd.cc files and private headers.
      hdrs: the headers that other libraries may include.
      deps: the dependencies of each build.
      visibility: of the library.
    """
    portable = []
    specific = {"//conditions:default": []}
    for isa, description in INSTRUCTION_SETS.items():
        constraints = ["@platforms//cpu:" + description["cpu"]] if description["cpu"] else []
        cc_library(
            name = name + "_" + isa,
            srcs = srcs,
            # Unless loops are aligned, a microkernel's speed moves by 15% with where it is linked.
            copts = COPTS + description["copts"] + ["-DJAX_EXT_ISA=" + isa, "-falign-loops=64"],
            linkstatic = True,
            target_compatible_with = constraints,
            textual_hdrs = hdrs,
            visibility = ["//visibility:private"],
            deps = deps,
        )
        labels = specific.setdefault(constraints[0], []) if constraints else portable
        labels.append(":" + name + "_" + isa)
    cc_library(name = name, visibility = visibility, deps = portable + select(specific))
