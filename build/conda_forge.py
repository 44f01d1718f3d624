"""Installs one conda-forge program into a folder: python conda_forge.py SPEC FOLDER."""

import asyncio
import os
import sys

import rattler


async def install(spec: str, folder: str) -> None:
  machine = rattler.VirtualPackage.detect()
  records = await rattler.solve(["conda-forge"], [spec], virtual_packages=machine)
  await rattler.install(records, target_prefix=folder, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
  asyncio.run(install(*sys.argv[1:]))
  os._exit(0)  # Rattler's threads can crash an interpreter that is shutting down.
