# These run from .venv, so that they are the versions that .ci/run uses.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: scripts/lint
        language: script
        pass_filenames: false
        types_or: [python, toml]
