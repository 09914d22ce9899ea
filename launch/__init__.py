"""Shell scripts that start recipes. It is a package so that the programs in experiments/ can be imported."""
