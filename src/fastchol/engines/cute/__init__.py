"""The CuTe DSL engine: the large route, with a persistent triangular update between its panels."""
