"""Drive's expert. It plans anew at every step, from the scene and the route, and is told nothing of any scenario.

It predicts the others along their lanes (`prediction`, `projection`), lays a path around obstacles (`lateral`), works
out when each stretch of that is taken (`occupancy`), and picks a speed (`speed`). All that it remembers is for how
long it has been held up.
"""
