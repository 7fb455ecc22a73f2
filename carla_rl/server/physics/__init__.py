"""How the bodies of a lite server move and touch: their dynamics and controls, the ground, kerbs and collisions."""
