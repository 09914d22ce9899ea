"""The mechanisms that recipes share. Control flow and research decisions stay in the recipes."""
