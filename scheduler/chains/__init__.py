"""Chains: a later step's input is the rows of the steps before it, as their batches commit."""
