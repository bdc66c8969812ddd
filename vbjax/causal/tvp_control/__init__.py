"""The default counterfactual: a hierarchical state-space model of the panel."""
