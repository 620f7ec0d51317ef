"""Recovery in place: a rank's side of it, which is to leave the broken groups and to share its state."""
