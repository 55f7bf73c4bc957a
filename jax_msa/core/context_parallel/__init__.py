"""Context parallelism: running the primitives when the keys are split along the sequence."""
