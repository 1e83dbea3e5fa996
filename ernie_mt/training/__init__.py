"""The trainer, its engine, evaluator and callbacks."""
