"""What `python -m fastchol` runs: the tuner, `warm` and `info`. None of it is bundled."""
