"""The command line: `python -m jax_ext check`."""

import argparse
import sys

from jax_ext._src.explain import selfcheck


def main() -> int:
  parser = argparse.ArgumentParser(prog="python -m jax_ext")
  commands = parser.add_subparsers(required=True, dest="command")
  check = commands.add_parser("check", help=selfcheck.__doc__, description=selfcheck.__doc__)
  check.add_argument(
    "--require",
    choices=selfcheck.PLATFORMS,
    help="fail unless JAX has a device of this platform",
  )
  return selfcheck.run(parser.parse_args().require)


if __name__ == "__main__":
  sys.exit(main())
