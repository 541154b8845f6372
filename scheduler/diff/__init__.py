"""What differs between an input and what is stored. `plan` counts it, and a scan applies it."""
