# `make docs` builds this. A warning fails the build, and every broken link or anchor is one.
site_name: yafsdp_compile
site_description: A torch.compile backend for fully sharded data-parallel training
use_directory_urls: false
strict: true
exclude_docs: "*.py\n__pycache__/"
hooks: [docs/site_hooks.py]
watch: [yafsdp_compile, passes, README.md, CHANGELOG.md, CONTRIBUTING.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# Paths begin at the repository's root: see docs/site_hooks.py.
nav:
  - First steps:
      - Start here: docs/index.md
      - Tutorial: docs/tutorial.md
      - Trainers: docs/trainers.md
      - Migrating: docs/migrating.md
  - How to:
      - Write your own loop: docs/training.md
      - Fit a step into memory: docs/memory.md
      - Save, load and export: docs/checkpoints.md
      - Run on several hosts: docs/cluster.md
      - Train on long sequences: docs/long-context.md
      - Divide experts: docs/experts.md
      - Use quantized weights: docs/quantized.md
      - Align and generate: docs/alignment.md
      - Plan a run: docs/planning.md
      - Monitor a run: docs/monitoring.md
      - Verify gradients: docs/verifying.md
      - Inspect the compiler: docs/inspecting.md
      - Write a pass: docs/writing-a-pass.md
  - Reference:
      - Public interface: docs/api.md
      - Functions and classes: docs/reference.md
      - Errors and limits: docs/troubleshooting.md
      - Models: docs/models.md
      - Changes: CHANGELOG.md
  - Design:
      - Architecture: docs/architecture.md
      - Performance: docs/performance.md
      - Contributing: CONTRIBUTING.md

# The site loads nothing from other hosts. Web fonts, `repo_url` and the `offline` plugin all would.
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The anchors that GitHub gives.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search:
      # So that `shard` finds `yafsdp_compile.shard(model)`.
      separator: '[\s\-.,:=()\[\]"`/]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/site_hooks.py:DescribePasses]
            allow_inspection: false
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_if_no_docstring: true
            show_source: false
            show_bases: false
            show_labels: false
            separate_signature: true
            show_signature_annotations: true
            line_length: 80
            docstring_section_style: list
            docstring_options: { warnings: false } # The build checks links, and leaves a docstring's style alone.
            members: false
            merge_init_into_class: true
