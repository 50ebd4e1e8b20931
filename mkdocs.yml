site_name: lyapjax
site_description: Lyapunov exponents in JAX
use_directory_urls: false  # So that the built site also opens from the file system.
exclude_docs: |
  /hooks/
  /images/*.py
  __pycache__/
watch: [README.md, lyapjax]

nav:
  - Home: index.md
  - Getting started:
      - installation.md
      - quick-start.md
      - Duration, step size and precision: choosing.md
  - Systems:
      - systems.md
      - system-types.md
      - gallery.md
  - Analyses:
      - analyses.md
      - spectrum.md
      - local-exponents.md
      - sweeps.md
      - vectors.md
      - derivatives.md
      - ftle.md
      - indices.md
      - sections.md
      - bifurcation.md
      - saving.md
  - Surrogates and determinism:
      - surrogates.md
      - study.md
      - determinism.md
  - Accuracy and speed:
      - Numerical method: method.md
      - error-bars.md
      - limits.md
      - speed.md
      - Hardware: hardware.md
  - Reference:
      - command-line.md
      - architecture.md
      - internals.md
      - Contributing: contributing.md
  - API reference:
      - All names: api.md
      - api/systems.md
      - api/functions.md
      - api/results.md
      - api/catalogue.md
      - api/plot.md
      - api/surrogates.md
      - api/determinism.md

theme:
  name: readthedocs  # It comes with MkDocs, fonts included.
  highlightjs: false  # That would load from another host. Pygments colours the code instead.
  navigation_depth: 2
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 2

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/hooks/pages.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/hooks/docstrings.py]
            docstring_options:
              warn_missing_types: false
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
