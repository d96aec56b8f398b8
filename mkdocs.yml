site_name: sb3_softrl
site_description: Policy gradients and soft reinforcement learning for Stable-Baselines3
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
exclude_docs: |
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
extra_javascript:
  - https://cdn.jsdelivr.net/npm/mathjax@3/es5/tex-chtml.js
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
  - Algorithms:
      - REINFORCE: algorithms/reinforce.md
      - SoftPG: algorithms/soft_pg.md
      - KLPPO: algorithms/kl_ppo.md
      - TRPO: algorithms/trpo.md
      - SoftDQN: algorithms/soft_dqn.md
      - SoftQL: algorithms/soft_ql.md
      - InverseSoftQ: algorithms/inverse_soft_q.md
  - From logs:
      - logs.md
      - datasets.md
  - Using them:
      - own_env.md
      - spaces.md
      - memory.md
      - temperature.md
      - masks.md
      - from_sb3.md
      - reliability.md
      - deployment.md
      - own_algorithm.md
      - finetune.md
  - Experiments:
      - cli.md
      - configs.md
      - sweeps.md
      - tuning.md
      - plugins.md
      - zoo.md
  - Theory as tools:
      - guide.md
      - tabular.md
      - estimators.md
  - Measurements:
      - results.md
      - performance.md
  - Reference:
      - api.md
      - architecture.md
      - contributing.md
