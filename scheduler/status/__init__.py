"""What a job has done: its progress, its findings, and checks of its output."""
