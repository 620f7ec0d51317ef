"""Groups and their collectives, which a C library built from the Go package carries out."""
