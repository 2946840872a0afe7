"""Calling generated code on tensors."""
