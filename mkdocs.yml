site_name: hydra-trainer
theme:
  name: material
  font: false  # the site asks no other host for anything
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
hooks: [scripts/site_hooks.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {show_root_heading: true, show_source: false, show_bases: false, heading_level: 3, filters: ["!^_"]}
markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
not_in_nav: /source/
nav:
  - Home: index.md
  - Getting started: [tutorial.md, lightning.md, examples.md]
  - How-to guides:
      - Your own code: [own-code.md, tasks.md, debugging.md, hydra.md]
      - Beyond one loss: [evaluation.md, hooks.md, phases.md, whole-batch.md, rl.md]
      - Built-in data and models: [text.md, vision.md, fine-tuning.md, hf-datasets.md, mixtures.md]
      - Faster and larger: [gpu.md, hardware.md, sharding.md, clusters.md, long-runs.md, profiling.md]
      - Keep and use a run: [resume.md, trained-models.md, wandb.md, trackers.md]
      - Find good settings: [sweeps.md, comparing.md, scaling.md]
  - Reference:
      [config.md, optimizers.md, schedules.md, recipes.md, checkpoints.md, report.md, extending.md, api.md, changelog.md]
  - Design: [same-run.md, performance.md, architecture.md]
