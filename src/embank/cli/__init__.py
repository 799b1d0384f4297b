"""The `embank` command. The library never imports it."""
