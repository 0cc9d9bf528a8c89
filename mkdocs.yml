site_name: batchline
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - installing.md
  - getting-started.md
  - migrating.md
  - no-edit.md
  - vectorize.md
  - sequences.md
  - samplers.md
  - workers.md
  - reproducibility.md
  - distributed.md
  - files.md
  - file-reference.md
  - images.md
  - language-models.md
  - time-series.md
  - readers.md
  - trainers.md
  - gpu.md
  - ray.md
  - tuning.md
  - performance.md
  - architecture.md
  - batch-programs.md
  - api.md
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
