"""From a kernel's name and arguments to a cached cubin and an XLA custom call."""
