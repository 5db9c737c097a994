site_name: blocknas
site_dir: build/site
use_directory_urls: false  # so that the pages open from a directory, without a server
hooks: [docs/hooks.py]
exclude_docs: "*.py*"
validation:
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false  # Pygments colours the code, so that the pages load nothing from elsewhere
markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - tables
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            inherited_members: true
            members_order: source
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Overview: index.md
  - Learn:
      - install.md
      - tutorial.md
      - tutorial-cluster.md
      - guide.md
      - python.md
      - glossary.md
  - Do:
      - data.md
      - job-file.md
      - results.md
      - questions.md
      - regression.md
      - adapt.md
      - nas.md
      - deploy.md
      - own-networks.md
      - cluster.md
      - resuming.md
      - large-data.md
      - gpu.md
      - biovid.md
      - paper-recipe.md
  - Understand:
      - method.md
      - families.md
      - performance.md
      - contributing.md
  - Reference:
      - reference/commands.md
      - reference/job-keys.md
      - reference/python.md
      - changes.md
