site_name: daskrig
theme: readthedocs
nav:
  - index.md
  - Running work:
      [maps.md, checkpoints.md, failures.md, tiles.md, formats.md, setup.md, pools.md, serial-rule.md, recipes.md]
  - On a cluster: [submitting.md, profiles.md, schedulers.md, doctor.md, hosts.md, attaching.md]
  - Following a run: [reports.md, record.md, errors.md]
  - Adopting it: [moving.md, compat.md, security.md, performance.md, reference.md]
  - Maintaining it:
      - contributing.md
      - architecture.md
      - dialects.md
      - inside-calls.md
      - inside-tiles.md
      - backends.md
      - inside-runs.md
      - stored-formats.md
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
