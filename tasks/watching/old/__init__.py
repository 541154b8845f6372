"""The digests by which earlier releases knew a task, so that their results are recognised."""
