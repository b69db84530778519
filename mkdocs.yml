site_name: jaxlogit
site_description: Logistic regression as pure JAX functions

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/probe.md
      - tutorials/study.md
      - tutorials/gradients.md
  - Guide:
      - api.md
      - sharp-edges.md
      - solvers.md
      - sweeps.md
      - training.md
      - inference.md
      - posterior.md
      - recipes.md
      - formulas.md
      - models.md
      - extending.md
      - data.md
      - scale.md
      - metrics-and-plots.md
      - migrating.md
  - reference.md
  - Background:
      - benchmarks.md
      - derivation.md
      - gallery.md
      - architecture.md

validation:
  anchors: warn
  omitted_files: warn

markdown_extensions:
  - pymdownx.arithmatex:
      generic: true
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences: # GitHub's form of displayed mathematics
        - name: math
          class: arithmatex
          format: !!python/object/apply:pymdownx.arithmatex.arithmatex_fenced_format
            kwds: {mode: generic}
  - toc:
      permalink: true
      toc_depth: 3 # the reference's attributes would bury its functions

extra_css: [style.css]

extra_javascript:
  - https://unpkg.com/mathjax@3/es5/tex-mml-chtml.js

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # Keywords that several functions share are described once.
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list # a table would call each such group required
            extensions: [docs/fence_examples.py, docs/hide_constructors.py]
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            show_bases: false # many are private
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

exclude_docs: "*.py\n__pycache__"
