"""From a table and the arguments of `vb.counterfactual` to a labelled panel."""
