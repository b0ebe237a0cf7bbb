"""Tree ensembles: LightGBM, XGBoost, CatBoost and scikit-learn's forests.

Settings are normalized to the library's parameters and checked, the library trains, and its trees are
converted to `podium.trees.Forest` for export. `boosting` holds early stopping and distributed training.
"""
