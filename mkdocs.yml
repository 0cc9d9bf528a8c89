site_name: batchline
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - Speed up my code:
      - migrating.md
      - no-edit.md
      - vectorize.md
      - performance.md
      - tuning.md
  - Recipes:
      - recipes/chat.md
      - recipes/tagging.md
      - recipes/tabular.md
      - recipes/forecasting.md
      - recipes/speech.md
      - recipes/segmentation.md
      - recipes/bad-batch.md
  - Guides:
      - getting-started.md
      - files.md
      - preparing.md
      - readers.md
      - shards.md
      - sequences.md
      - language-models.md
      - time-series.md
      - images.md
      - samplers.md
      - mixing.md
      - block-order.md
      - reproducibility.md
      - workers.md
      - gpu.md
      - distributed.md
      - trainers.md
      - ray.md
  - Reference:
      - api.md
      - file-reference.md
      - installing.md
  - Contributing:
      - architecture.md
      - batch-programs.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
            docstring_options:
              warn_missing_types: false
