"""The stand-in for `torch.linalg.cholesky`. None of it is bundled into the submission."""
