"""The parts of schedule rules that several targets share."""
