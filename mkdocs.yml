site_name: difflab
theme: mkdocs
markdown_extensions: [tables, fenced_code]
validation: {omitted_files: warn, anchors: warn}
nav:
  - Getting started: index.md
  - Tutorial: tutorial.md
  - Recipes: recipes.md
  - Reaching with muscles: muscles.md
  - Examples: examples.md
  - Reproduction: reproduction/index.md
  - Guide:
      - rollout.md
      - simulators.md
      - robots.md
      - impacts.md
      - sensors.md
      - legged.md
      - materials-and-tools.md
      - fluids.md
      - scenes.md
      - training.md
      - planning.md
      - vision.md
      - attacks.md
      - your-own-physics.md
      - blocks.md
      - contract.md
      - pitfalls.md
  - Reference:
      - api.md
      - limits.md
      - performance.md
      - gpu.md
      - architecture.md
      - compiler.md
      - contributing.md
      - changelog.md
