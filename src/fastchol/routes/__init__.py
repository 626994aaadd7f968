"""Route tables: which engine serves which problems."""
