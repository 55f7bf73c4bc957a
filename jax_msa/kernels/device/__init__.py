"""What every kernel is made of: instructions, control flow, memory, pipelines and products."""
