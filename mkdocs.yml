site_name: mpfl
site_description: Nash equilibria of games whose players cannot pool their data
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - tables
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
nav:
  - index.md
  - tutorial.md
  - How to:
      - how-to/cournot.md
      - how-to/scenarios.md
      - how-to/personalized.md
      - how-to/charging.md
      - how-to/python-game.md
      - how-to/population.md
      - how-to/oracle.md
      - how-to/training.md
      - how-to/carbon-tax.md
      - how-to/merger.md
      - how-to/tolls.md
      - how-to/compare-methods.md
      - how-to/checkpoints.md
      - how-to/federation.md
      - how-to/cluster.md
  - Reference:
      - reference/games.md
      - reference/methods.md
      - reference/derivatives.md
      - reference/api.md
      - reference/command.md
      - reference/game-files.md
      - reference/tables.md
      - reference/results.md
      - reference/theory.md
      - reference/wire-format.md
      - reference/limits.md
  - Explanation:
      - explanation/default-solver.md
      - explanation/first-order.md
      - explanation/training.md
      - explanation/runners.md
      - explanation/privacy.md
      - explanation/architecture.md
  - reproduction.md
  - performance.md
  - changelog.md
