"""From a batch's results to the output: packs, the writer, the fence and the commit."""
