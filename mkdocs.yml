site_name: jax_msa
site_description: MiniMax Sparse Attention for JAX
site_dir: build/site
strict: true
hooks: [docs/site_files.py]
watch: [jax_msa, README.md, CHANGELOG.md, CONTRIBUTING.md]

nav:
  - Home: README.md
  - Install: docs/install.md
  - Convert:
      - docs/stages.md
      - docs/guide.md
  - Train:
      - docs/examples.md
      - docs/models.md
      - docs/parallel.md
      - docs/maxtext.md
  - Ship:
      - docs/shipping.md
      - docs/generation.md
  - Reference:
      - docs/layer.md
      - docs/checkpoints.md
      - docs/api.md
      - docs/reference.md
      - docs/command_line.md
      - docs/performance.md
      - CHANGELOG.md
  - Changing it:
      - CONTRIBUTING.md
      - docs/design.md
      - docs/tcgen05.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme: readthedocs

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight: { use_pygments: false }
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
