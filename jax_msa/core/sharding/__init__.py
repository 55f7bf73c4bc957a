"""Sharding under plain `jit`: each device runs a primitive on its own shard, with no gathers.

XLA can partition neither a custom call nor a loop over a work list. `explicit_mesh` and `auto_mesh`
do it for the two kinds of mesh axis, and `split` holds what they have in common.
"""
