"""Models whose calls form sequences: decoders with a cache, and models with a recurrent state."""
