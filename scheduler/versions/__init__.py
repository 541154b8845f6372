"""An output's versions: numbering them, reading and comparing their rows, and adding a sample."""
