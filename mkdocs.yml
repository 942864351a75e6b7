site_name: daskrig
theme: readthedocs
nav:
  - index.md
  - Running work: [maps.md, serial-rule.md, pools.md, tiles.md, formats.md, setup.md, recipes.md]
  - Sites: [submitting.md, profiles.md, schedulers.md, hosts.md, attaching.md, doctor.md, dialects.md]
  - When things go wrong: [failures.md, checkpoints.md, reports.md, record.md, errors.md]
  - Adopting it: [moving.md, compat.md, security.md, performance.md, reference.md]
  - Maintaining it: [architecture.md, backends.md, stored-formats.md, contributing.md]
hooks: [docs/hooks/messages.py]
exclude_docs: hooks/
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_source: false
            show_bases: false
            show_root_toc_entry: false
            filters: ["!^_"]
            members_order: source
