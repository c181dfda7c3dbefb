"""Generation of random valid graphs, with the expected value of every tensor, for the fuzzer."""
