"""The schedule search over any set of knobs: a config stands in for a candidate, and each knob for a decision."""
