"""The operation `transpose`: a triangle, into the other layout."""
