"""Road networks: OpenDRIVE files compiled into towns, and routes through them.

`catalog.load` gives a `town.Town` for a name or path, by way of `opendrive` (checks and repairs) and `compiler`.
`routes` plans over the lane `graph`.
"""
