"""The stage in which new, resumed and branched runs differ. `decide.py` gives the config and the state to load."""
