"""The stand-ins for torch's functions: one file an operation, on shared registration. None of it is bundled."""
