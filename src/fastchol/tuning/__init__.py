"""The tuner: it measures the engines on the card at hand, and writes a route table. None of it is bundled."""
