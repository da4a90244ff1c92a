"""The wire formats. Only this package names an API's fields, and it does no I/O.

`protocols` says what a format provides, and `items`, `envelope` and `outcome` hold the classes that it extends. The
other modules here serve every format. Each subpackage is one format, and `registry` lists them.
"""
