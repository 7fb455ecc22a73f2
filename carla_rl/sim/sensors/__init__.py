"""The cameras and the lidar of the built-in simulator and the lite server, for a batch of sensors at once.

They see `quads`: a town's `scenery`, and the `boxes` of its bodies. The `rasteriser` draws those for `cameras`, and
`lidar` casts rays at them. `raw` reads what a server's sensors send into the same forms.
"""
