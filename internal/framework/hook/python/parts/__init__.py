"""The parts of the hook that sitecustomize.part loads on demand."""
