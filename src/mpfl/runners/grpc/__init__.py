"""A federation of separate organisations, over gRPC with mutual TLS."""
