"""On an NVIDIA GPU, recurrent calls that name nothing get cuDNN and meet the contract."""

from absl.testing import absltest

from tests.support import default_contract, harness

if harness.DEVICE == "cuda":

  class DefaultTest(default_contract.DefaultContract):
    pass


if __name__ == "__main__":
  absltest.main()
