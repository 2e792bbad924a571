site_name: Tercel
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - Start: index.md
  - Guide:
      - Data: data.md
      - Models: models.md
      - Pretrained weights: weights.md
      - Training: training.md
      - Multiple GPUs and nodes: clusters.md
      - Scores: scores.md
      - The report: report.md
      - Predicting: predicting.md
      - Export: export.md
      - Python: python.md
      - Migrating: migrating.md
      - Examples: examples.md
  - Reference:
      - Command line: reference/cli.md
      - Settings: reference/settings.md
      - Python API: reference/api.md
      - File formats: reference/formats.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
exclude_docs: "*.py"
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - cyclopts
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_labels: false
            heading_level: 3
            members_order: source
            show_signature_annotations: true
            separate_signature: true
            members: false
            show_if_no_docstring: true
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
