site_name: sb3_softrl
site_description: Policy gradients and soft reinforcement learning for Stable-Baselines3
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
exclude_docs: |
  __pycache__/
  /hooks.py
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
hooks: [docs/hooks.py]
use_directory_urls: false  # so that site/ can be read from disk
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: sphinx
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            heading_level: 3
nav:
  - Start here: index.md
  - Tutorial: tutorial.md
  - Train:
      - from_sb3.md
      - own_env.md
      - spaces.md
      - masks.md
      - limits.md
      - games.md
      - memory.md
      - temperature.md
      - reliability.md
      - deployment.md
  - Run experiments:
      - cli.md
      - runs.md
      - configs.md
      - sweeps.md
      - tuning.md
      - zoo.md
  - Learn from logs:
      - logs.md
      - datasets.md
      - offline.md
      - fit_reward.md
  - Other jobs:
      - tabular.md
      - finetune.md
      - estimators.md
      - own_algorithm.md
      - plugins.md
  - Algorithms:
      - algorithms/kl_ppo.md
      - algorithms/trpo.md
      - algorithms/soft_pg.md
      - algorithms/reinforce.md
      - algorithms/soft_dqn.md
      - algorithms/soft_ac.md
      - algorithms/soft_ql.md
      - algorithms/inverse_soft_q.md
      - finetuner.md
  - Reference:
      - models.md
      - files.md
      - results.md
      - performance.md
      - guide.md
      - api.md
      - contributing.md
