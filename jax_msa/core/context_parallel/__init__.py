"""Context parallelism: running the primitives when the keys are split along the sequence.

A *shard* is one device's part of the sequence. It holds one *run* of consecutive tokens, or two
under the zigzag layout. `exchange` wraps an implementation's primitives, and leaves it to a
strategy from `gathering` or `ring` to bring each query together with every key.
"""
