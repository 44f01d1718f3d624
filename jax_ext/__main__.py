"""The command line: `python -m jax_ext check` and `python -m jax_ext scaling`."""

import argparse
import sys

from jax_ext._src.explain import scaling, selfcheck


def main() -> int:
  parser = argparse.ArgumentParser(prog="python -m jax_ext")
  commands = parser.add_subparsers(required=True, dest="command")
  check = commands.add_parser("check", help=selfcheck.__doc__, description=selfcheck.__doc__)
  check.add_argument(
    "--require",
    choices=selfcheck.PLATFORMS,
    help="fail unless JAX has a device of this platform",
  )
  threads = commands.add_parser("scaling", help=scaling.__doc__, description=scaling.__doc__)
  threads.add_argument("--length", type=int, default=2048, help="of the sequences, in tokens")
  options = parser.parse_args()
  if options.command == "check":
    return selfcheck.run(options.require)
  if not 16 <= options.length <= 2**15:
    parser.error(f"--length: expected 16 to 32768, got {options.length}")
  return scaling.run(options.length)


if __name__ == "__main__":
  sys.exit(main())
