"""The page, in a real browser. It is a package so that its tests can share one."""
