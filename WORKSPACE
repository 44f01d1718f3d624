workspace(name = "jax_ext")

load("//third_party/python:environment.bzl", "python_environment")
load("//third_party/vendor:libraries.bzl", "vendor_libraries")

# Bazel's own tools load these three. Local stand-ins let it build with no download.
[local_repository(
    name = name,
    path = "third_party/" + name,
) for name in [
    "bazel_skylib",
    "rules_cc",
    "rules_python",
]]

python_environment(name = "python")

register_toolchains("@python//:toolchain")

# These are looked for only when a target needs them.
vendor_libraries(name = "cuda")

vendor_libraries(name = "rocm")
