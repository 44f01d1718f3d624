"""Builds one set of sources for each instruction set."""

load("@rules_cc//cc:defs.bzl", "cc_library")
load(":build_flags.bzl", "COMMON_FLAGS", "INSTRUCTION_SETS", "simd_flags")

def simd_libraries(name, srcs, deps):
    """Declares a library for each instruction set.

    Args:
      name: the prefix of the libraries' names.
      srcs: the sources of each.
      deps: the dependencies of each.

    Returns:
      The labels of those that suit the target's architecture.
    """
    portable = []
    specific = {"//conditions:default": []}
    for isa, description in INSTRUCTION_SETS.items():
        library = name + "_" + isa
        architecture = description["architecture"]
        constraints = [] if architecture == "any" else ["@platforms//cpu:" + architecture]
        cc_library(
            name = library,
            srcs = srcs,
            copts = COMMON_FLAGS + simd_flags(isa),
            linkstatic = True,
            target_compatible_with = constraints,
            deps = deps,
        )
        labels = specific.setdefault(constraints[0], []) if constraints else portable
        labels.append(":" + library)
    return portable + select(specific)
