# micromamba create -f environment.yml && micromamba activate carla-rl     (conda and mamba work too)
name: carla-rl
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - -e .  # keeps a torch that is already there; docs/gpus.md says which build a GPU needs
