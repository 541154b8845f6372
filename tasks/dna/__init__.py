"""dna-tokenize: tables of sequences to token ids."""
