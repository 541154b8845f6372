"""Decoding and encoding, in a child or in its helper processes."""
