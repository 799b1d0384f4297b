"""The `embank` command. The library never imports it.

`app` lists the commands, and each has a module of its name. They share `options` and `terminal`, and the click model's
parts: `clicklog` reads its data, `model` defines it, `trainer` trains it and `checkpoints` stores it.
"""
