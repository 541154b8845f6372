"""Tasks that pass texts or images through an encoder: t5-encode and embed."""
