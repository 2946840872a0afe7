"""Design spaces: the rules that derive them, mutators that move in them, and post-processors."""
