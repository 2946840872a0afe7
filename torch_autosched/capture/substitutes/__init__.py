"""Calls in Dynamo's graph that are traced as other code, where their own ATen operators would make poor kernels."""
