site_name: cudaly
site_description: Typed CUDA devices, streams, arrays, kernels and graphs for Python, testable without a GPU
use_directory_urls: false # so that the built site can be read from a folder, with no server
exclude_docs: |
  /source_links.py
  __pycache__/

theme:
  name: readthedocs
  navigation_depth: 2

nav:
  - index.md
  - tutorial.md
  - How to:
      - how-to/overlap-uploads.md
      - how-to/asyncio-server.md
      - how-to/test-in-ci.md
      - how-to/test-pytorch.md
      - how-to/migration.md
      - how-to/other-libraries.md
      - how-to/torch.md
      - how-to/one-process-per-gpu.md
      - how-to/share-arrays.md
      - how-to/troubleshooting.md
      - hardware.md
  - Reference:
      - reference/scopes.md
      - reference/streams.md
      - reference/arrays.md
      - reference/exchange.md
      - reference/typing.md
      - reference/kernels.md
      - reference/graphs.md
      - reference/graphed.md
      - reference/guards.md
      - reference/testing.md
      - reference/simulator.md
      - reference/compatibility.md
      - reference/monitoring.md
      - reference/commands.md
  - API:
      - api/cudaly.md
      - api/kernels.md
      - api/guards.md
      - api/ipc.md
      - api/protocols.md
      - api/tools.md
      - api/sim.md
  - Design notes:
      - design/comparison.md
      - performance.md
      - driver.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

hooks:
  - docs/source_links.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # read the sources: compiled modules have no annotations
            inherited_members: true # most methods stand in private, compiled bases
            filters: ["!^_", "^__(new|enter|await|call|getitem|len|index|cuda_stream|cuda_array_interface|dlpack|dlpack_device)__$"]
            members_order: [__all__, source]
            merge_init_into_class: true
            overloads_only: true # the implementation behind overloads takes `object`
            separate_signature: true
            show_signature_annotations: true
            signature_crossrefs: true
            show_if_no_docstring: true
            show_bases: false
            show_source: false
            show_root_toc_entry: false
            line_length: 100
