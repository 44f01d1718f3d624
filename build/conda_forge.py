"""Installs one conda-forge program into a folder: python conda_forge.py SPEC FOLDER [PLATFORM]."""

import asyncio
import os
import pathlib
import shutil
import sys
import tempfile

import rattler
import rattler.package_streaming


async def install(spec: str, folder: str) -> None:
  machine = rattler.VirtualPackage.detect()
  records = await rattler.solve(["conda-forge"], [spec], virtual_packages=machine)
  await rattler.install(records, target_prefix=folder, show_progress=sys.stderr.isatty())


async def unpack(spec: str, folder: str, platform: str) -> None:
  """For another platform. Installing would need its tools, such as `codesign`."""
  machine = [
    rattler.GenericVirtualPackage(
      rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
    )
    for name, version in (("__osx", "14"), ("__win", "10"))
  ]
  for record in await rattler.solve(
    ["conda-forge"], [spec], platforms=[platform, "noarch"], virtual_packages=machine
  ):
    with tempfile.TemporaryDirectory() as files:
      await rattler.package_streaming.download_and_extract(
        rattler.Client(), record.url, pathlib.Path(files)
      )
      shutil.copytree(files, folder, dirs_exist_ok=True, ignore_dangling_symlinks=True)


if __name__ == "__main__":
  asyncio.run((unpack if sys.argv[3:] else install)(*sys.argv[1:]))
  os._exit(0)  # Rattler's threads can crash an interpreter that is shutting down.
