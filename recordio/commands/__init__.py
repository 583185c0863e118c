"""The Python function of each command, in a module with the command's name.

A command function prints nothing, and most return a dict that `recordio.reports` describes.

Reading order: `count` and `head` are the simplest. `validate`, `inspect` and `view` report what
`recordio.analysis` finds. `index`, `repair`, `reshard`, `extract`, `export` and `import_table`
write files in a transaction. `convert` is a package of its own.
"""
