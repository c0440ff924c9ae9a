# Zensical's configuration. `make docs` stages the pages in build/docs, in the repository's layout, and builds site/.
site_name: avvp_zoo
site_description: A toolbox for weakly supervised audio-visual video parsing
docs_dir: build/docs

theme:
  font: false  # The site then loads nothing from other hosts.
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.tabs, search.highlight]
extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # Anchors are then the same as on GitHub.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

nav:
  - Start:
      - README.md
      - docs/install.md
      - docs/concepts.md
      - docs/tutorial.md
  - Guides:
      - docs/guides/training.md
      - docs/guides/benchmarks.md
      - docs/guides/evaluation.md
      - docs/guides/experiments.md
      - docs/guides/tuning.md
      - docs/guides/cluster.md
      - docs/guides/extending.md
      - docs/guides/prediction.md
      - docs/guides/own_videos.md
      - docs/guides/own_features.md
      - docs/guides/supervision.md
      - docs/guides/sharing.md
  - Methods:
      - model_zoo.md
      - docs/methods/cmpae.md
      - docs/methods/coleaf.md
      - docs/methods/evipls.md
      - docs/methods/fc2.md
      - docs/methods/han.md
      - docs/methods/jomold.md
      - docs/methods/leap.md
      - docs/methods/lsld.md
      - docs/methods/ma.md
      - docs/methods/mgn.md
      - docs/methods/mmcse.md
      - docs/methods/nrep.md
      - docs/methods/temtg.md
      - docs/methods/tencats.md
      - docs/methods/unav.md
      - docs/methods/uwav.md
      - docs/methods/valor.md
      - docs/methods/recommended.md
      - docs/methods/zero_shot.md
  - Reference:
      - docs/reference/README.md
      - docs/reference/commands.md
      - docs/reference/api.md
      - docs/reference/parts.md
      - docs/reference/configs.md
      - docs/reference/training.md
      - docs/reference/slots.md
      - docs/reference/datasets.md
      - docs/reference/downloads.md
      - docs/reference/data.md
      - docs/reference/labels.md
      - docs/reference/extraction.md
      - docs/reference/prediction.md
      - docs/reference/scores.md
      - docs/reference/experiments.md
      - docs/reference/figures.md
      - docs/reference/costs.md
      - docs/reference/stages.md
      - docs/reference/sharing.md
      - docs/reference/formats.md
      - docs/reference/performance.md
  - Contributing: CONTRIBUTING.md
  - Changelog: CHANGELOG.md
