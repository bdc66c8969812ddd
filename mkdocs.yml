site_name: vbjax
theme: readthedocs
strict: true
validation: {anchors: warn}
hooks: [docs/hooks.py]
exclude_docs: "*.py"
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
            extensions: [docs/equinox_fields.py]
nav:
  - index.md
  - Counterfactuals: [counterfactuals.md, results.md, planning.md, tvp_control.md, estimators.md, checks.md]
  - Time series: [regression.md, koop_korobilis.md, forecasting.md, var.md, shrinkage.md]
  - Cross-sections: [splines.md, selection.md, mixtures.md, robust.md]
  - Factors and text: [factors.md, publication.md, topics.md, indices.md]
  - Your own model: [variational.md, stochastic.md, bounds.md]
  - Using it: [tables.md, arrays.md, experiments.md]
  - Reference: [reference.md, benchmarks.md, architecture.md]
