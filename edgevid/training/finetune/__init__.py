"""Train a backbone together with its head. See docs/finetuning.md."""
