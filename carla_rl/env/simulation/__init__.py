"""An environment on a simulator of its own: making it, resetting it and ticking it."""
