"""A micro-batch as a prefix tree, in which every token appears once. docs/tree.md draws one."""
