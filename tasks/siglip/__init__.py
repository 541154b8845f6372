"""siglip-preprocess: images and class prompts to raw tensors."""
