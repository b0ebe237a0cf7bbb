site_name: Podium
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [core, plugins, serve]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_signature_annotations: true
            members_order: source
            merge_init_into_class: true
            filters: ["!^_"]
nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Tasks:
      - task-file.md
      - files.md
      - columns.md
      - validation.md
      - multi-table.md
      - text.md
      - ctr.md
      - recommend.md
      - forecast.md
      - forecast-models.md
      - intervals.md
      - graph.md
  - Training:
      - search.md
      - models.md
      - crosses.md
      - explain.md
      - workbench.md
      - scale.md
  - Serving:
      - serving.md
      - events.md
      - deployment.md
      - monitoring.md
  - Development:
      - plugins.md
      - architecture.md
      - reference.md
      - benchmarks.md
