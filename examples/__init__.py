"""Run `python examples/train_gpt.py --help`."""
