"""Context parallelism: running the primitives when the keys are split along the sequence.

A *shard* is one device's part of the sequence. It holds one *run* of consecutive tokens, or two
under the zigzag layout. `exchange` wraps an implementation's primitives, and hands each call
as a `Task` to a strategy from `gathering` or `ring`, which brings each query to every key.
"""
